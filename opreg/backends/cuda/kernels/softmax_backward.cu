// Softmax's backward: d_scores = y · (grad - sum(y · grad)). dx is that times the scale, and a bias gets its sums.
//
// The rows that add up to one row of the bias form a group. A block visits the rows of one group and keeps their sums
// in registers, so the bias's gradient costs no second pass. Without sums, all rows are one group.
//
// Constants: the operands Y, Grad, Dx, DScores (for a bias that needs no sums) and Sums; those of row_threads.cuh.

#include "row_threads.cuh"

// Whether a block loops over rows. A cluster is slow to start, so it does even without sums.
constexpr bool PERSISTENT = Sums::present || CLUSTER > 1;

struct Args {
  Sums::type* sums;  // [splits, groups, width]
  Tensors<4> tensors;
  FastDivmod groups;
  i64 group_rows, splits;  // `splits` blocks or clusters share a group's rows
  float scale;
};

KERNEL(THREADS, BLOCKS_PER_SM) softmax_backward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  i64 split = RowThreads::cluster_index();
  const i64 group = args.groups.divmod(split), first_row = split * ROWS_PER_BLOCK, stride = args.splits * ROWS_PER_BLOCK;
  ColumnSums<Sums> sums{args.sums + RowThreads::cluster_index() * tensors.width};
  RowThreads threads;
  pdl_wait();

  for (i64 top = first_row; top < args.group_rows; top += stride) {
    const i64 in_group = top + threadIdx.y, row = group * args.group_rows + in_group;
    const Coord coord = tensors.coord(row);
    const auto y = tensors.row<Y>(0, coord);
    const auto grad = tensors.row<Grad>(1, coord);

    VecOf<Y> ys[VECS_PER_THREAD];
    VecOf<Grad> grads[VECS_PER_THREAD];
    auto load = [&] { threads.each([&](int u, Column at) { ys[u] = y.load(at), grads[u] = grad.load(at); }); };
    threads.begin(in_group < args.group_rows ? tensors.width : 0, load);
    if (PERSISTENT && !STREAMED && in_group + stride < args.group_rows) {
      const Coord next = tensors.coord(row + stride);
      threads.prefetch(tensors.row<Y>(0, next));
      threads.prefetch(tensors.row<Grad>(1, next));
    }

    float dot[1] = {};
    threads.pass(load, [&](int u, Column) { UNROLLED(i, VEC) dot[0] = fmaf(ys[u][i], grads[u][i], dot[0]); });
    threads.reduce(dot);
    threads.pass(load, [&](int u, Column at) {
      float d_scores[VEC], dx[VEC];
      sums.reload(u, at, top == first_row);
      UNROLLED(i, VEC) {
        d_scores[i] = ys[u][i] * (grads[u][i] - dot[0]), dx[i] = d_scores[i] * args.scale;
        sums.add(u, i, d_scores[i]);
      }
      sums.write_back(u, at);
      tensors.row<Dx>(2, coord).store(at, dx);
      tensors.row<DScores>(3, coord).store(at, d_scores);
    });
    if constexpr (!PERSISTENT) break;
  }
  sums.store(tensors.width);
}
