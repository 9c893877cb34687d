// Softmax of x · scale for wide rows, which are staged in shared memory. Each exponential is taken twice, once for the
// sum and once for the result, because keeping it would take three times the space.
//
// Constants: the operand X; SCALED, unless the scale is 1; and those of staged_rows.cuh.

#include "softmax.cuh"
#include "staged_rows.cuh"

struct Args {
  Tensors<6> tensors;  // as in softmax_forward.cu
  i64 slice_width;
  float scale;
};

KERNEL(THREADS, BLOCKS_PER_SM) softmax_staged_forward(const __grid_constant__ Args args) {
  using Slice = StagedSlice<1>;
  const auto& tensors = args.tensors;
  const Coord coord = tensors.coord(RowThreads::cluster_index());
  const auto x = tensors.row<X>(0, coord);
  const auto y = tensors.row<OperandType<T, true>>(4, coord);
  const Slice slice(y, tensors.width, args.slice_width);
  auto score = [&](float value) { return SCALED ? value * args.scale : value; };
  pdl_wait_rows(x, y);
  slice.stage(x);
  RowThreads threads;
  slice.wait();

  float own_max = Max::IDENTITY, sum = 0.f;
  slice.each_tile([&](const auto& vecs, const auto& in_bounds) {
    float scores[Slice::READS][Slice::READ_WIDTH], new_max = own_max;
    UNROLLED(u, Slice::READS) UNROLLED(i, Slice::READ_WIDTH) {
      scores[u][i] = in_bounds[u] ? score(vecs[u][0][i]) : -infinity();
      new_max = fmaxf(new_max, scores[u][i]);
    }
    sum *= exp_shifted(own_max, new_max), own_max = new_max;
    UNROLLED(u, Slice::READS) UNROLLED(i, Slice::READ_WIDTH) sum += exp_shifted(scores[u][i], own_max);
  });
  float warp_max[1] = {own_max};
  threads.within_warp(warp_max, Max{});
  const Normalizer whole(threads, warp_max[0], sum * exp_shifted(own_max, warp_max[0]));
  slice.store([&](const auto& inputs) { return exp_shifted(score(inputs[0]), whole.row_max) * whole.inverse_sum; });
}
