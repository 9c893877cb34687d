// Softmax of x · scale + biases, under a mask and a causal limit. Masks and biases are broadcast by their strides.
//
// Constants: the operands X, Mask, Bias0, Bias1 and Y; CAUSAL; and those of row_threads.cuh.

#include "softmax.cuh"

struct Args {
  Tensors<6> tensors;  // the last has no data: its offset is the query's index
  i64 first_limit;     // the number of keys that query 0 sees
  i64 splits;
  float scale;
};

inline void softmax_row(const Args& args, RowThreads& threads, i64 row) {
  const auto& tensors = args.tensors;
  const Coord coord = tensors.coord(row);
  const auto x = tensors.row<X>(0, coord);
  const auto mask = tensors.row<Mask>(1, coord);
  const auto bias0 = tensors.row<Bias0>(2, coord);
  const auto bias1 = tensors.row<Bias1>(3, coord);
  const auto y = tensors.row<Y>(4, coord);
  const i64 limit = args.first_limit + tensors.offset(5, coord);

  float scores[VECS_PER_THREAD][VEC];
  auto load = [&] {
    struct { VecOf<X> x; VecOf<Mask> mask; VecOf<Bias0> bias0; VecOf<Bias1> bias1; } in[VECS_PER_THREAD];
    threads.each([&](int u, Column at) {
      at.in_bounds &= !CAUSAL || at.index < limit;
      in[u] = {x.load(at), mask.load(at), bias0.load(at), bias1.load(at)};
    });
    if (CLUSTER > 1 && row + args.splits < tensors.rows) threads.prefetch(tensors.row<X>(0, tensors.coord(row + args.splits)));
    threads.each([&](int u, Column at) {
      const int visible = CAUSAL ? max(min(limit - at.index, i64(VEC)), i64(0)) : VEC;
      UNROLLED(i, VEC) {
        // Out of bounds a mask reads as zeros, so one select does. A cluster's many vectors would spill their predicates.
        if constexpr (Mask::present && CLUSTER == 1) {
          const float score = fmaf(in[u].x[i], args.scale, in[u].bias0[i]) + in[u].bias1[i];
          scores[u][i] = in[u].mask.nonzero(i) && i < visible ? score : -infinity();
        } else {
          const bool kept = at.in_bounds && i < visible && in[u].mask.nonzero(i);
          scores[u][i] = kept ? in[u].x[i] * args.scale + in[u].bias0[i] + in[u].bias1[i] : -infinity();
        }
      }
    });
  };
  pdl_wait_rows(x, mask, bias0, bias1, y);
  threads.begin(row < tensors.rows ? tensors.width : 0, load);

  // The maximum stays finite, so that a fully masked row has terms of 0 and not NaN.
  float row_max[1] = {Max::IDENTITY}, sum[1] = {};
  threads.pass(load, [&](int u, Column) { UNROLLED(i, VEC) row_max[0] = fmaxf(row_max[0], scores[u][i]); });
  threads.within_warp(row_max, Max{});
  threads.pass(load, [&](int u, Column) { UNROLLED(i, VEC) sum[0] += scores[u][i] = exp_shifted(scores[u][i], row_max[0]); });
  const Normalizer whole(threads, row_max[0], sum[0]);
  const float factor = (WARPS_PER_ROW > 1 ? exp_shifted(row_max[0], whole.row_max) : 1.f) * whole.inverse_sum;

  threads.pass(load, [&](int u, Column at) {
    float results[VEC];
    UNROLLED(i, VEC) results[i] = (STREAMED ? exp_shifted(scores[u][i], row_max[0]) : scores[u][i]) * factor;
    y.store(at, results);
  });
}

KERNEL(THREADS, BLOCKS_PER_SM) softmax_forward(const __grid_constant__ Args args) {
  RowThreads threads;
  if constexpr (CLUSTER > 1) {  // a cluster is slow to start, so it is persistent
    for (i64 row = RowThreads::cluster_index(); row < args.tensors.rows; row += args.splits) softmax_row(args, threads, row);
  } else {
    softmax_row(args, threads, RowThreads::cluster_index() * ROWS_PER_BLOCK + threadIdx.y);
  }
}
