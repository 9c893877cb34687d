// What softmax's forward kernels share: the merging of a row's partial sums.
#pragma once
#include "row_threads.cuh"

// A row's maximum, and the reciprocal of its sum of exp(score - maximum), or 0 if nothing is left of the row.
struct Normalizer {
  float row_max, inverse_sum;

  // Each thread's `own_sum` is relative to the maximum of its warp alone, so the warps synchronise only once.
  Normalizer(RowThreads& threads, float warp_max, float own_sum) : row_max(warp_max) {
    float sum[1] = {own_sum};
    threads.within_warp(sum, Sum{});
    if constexpr (WARPS_PER_ROW > 1) {
      const float mine[2] = {warp_max, sum[0]};
      const auto& partials = threads.exchange(mine);
      row_max = threads.across_warps(Max{}, [&](int warp) { return partials[0][warp]; });
      sum[0] = threads.across_warps(Sum{}, [&](int warp) { return partials[1][warp] * exp_shifted(partials[0][warp], row_max); });
    }
    inverse_sum = sum[0] == 0.f ? 0.f : fast_reciprocal(sum[0]);
  }
};
