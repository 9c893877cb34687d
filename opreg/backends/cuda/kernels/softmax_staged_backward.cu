// Softmax's backward for wide rows, which are staged in shared memory: dx = y · (grad - sum(y · grad)) · scale.
//
// Constants: the operands Y and Grad; and those of staged_rows.cuh.

#include "staged_rows.cuh"

struct Args {
  Tensors<4> tensors;  // as in softmax_backward.cu
  i64 slice_width;
  float scale;
};

KERNEL(THREADS, BLOCKS_PER_SM) softmax_staged_backward(const __grid_constant__ Args args) {
  using Slice = StagedSlice<2>;
  const auto& tensors = args.tensors;
  const Coord coord = tensors.coord(RowThreads::cluster_index());
  const auto y = tensors.row<Y>(0, coord);
  const auto grad = tensors.row<Grad>(1, coord);
  const auto dx = tensors.row<OperandType<T, true>>(2, coord);
  const Slice slice(dx, tensors.width, args.slice_width);
  pdl_wait_rows(y, grad, dx);
  slice.stage(y, grad);
  RowThreads threads;
  slice.wait();

  float dot[1] = {};
  slice.each_tile([&](const auto& vecs, const auto&) {
    UNROLLED(u, Slice::READS) UNROLLED(i, Slice::READ_WIDTH) dot[0] = fmaf(vecs[u][0][i], vecs[u][1][i], dot[0]);
  });
  threads.reduce(dot);
  slice.store([&](const auto& inputs) { return inputs[0] * (inputs[1] - dot[0]) * args.scale; });
}
