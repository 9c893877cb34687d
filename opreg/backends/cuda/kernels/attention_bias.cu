// Copies a bias of any strides into tiles, in the order of attention.cuh's registers. Every matrix that shares the bias
// then reads it with whole 16-byte loads, and never past an edge.
//
// Constants: FINITE, to turn NaN and +inf into 0. The backward needs that: under the mask they must not spread, and
// elsewhere they have already made the statistics NaN.

#include "attention.cuh"

struct Args {
  T* tiles;
  Tensors<1> biases;
  i64 rows, columns, row_step, column_step;
  Divider row_tiles, column_tiles;
};

KERNEL(512) attention_bias(const __grid_constant__ Args args) {
  Index group = blockIdx.x;
  const int left = args.column_tiles.peel(group) * 64 + threadIdx.x / 128 * 16 + first_column();
  const int top = args.row_tiles.peel(group) * 64 + first_row();
  const T* bias = args.biases.row<Slot<T, true>>(0, args.biases.place(group)).start;
  await_inputs(bias);
  float values[8];
  UNROLLED(i, 8) {
    const int row = top + i / 2 % 2 * 8, column = left + i / 4 * 8 + i % 2;
    values[i] = load<1, true>(bias, row * args.row_step + column * args.column_step, 1, row < args.rows && column < args.columns)[0];
  }
  UNROLLED(i, 8) if (FINITE && !(values[i] < infinity())) values[i] = 0.f;
  store<true>(args.tiles, i64(blockIdx.x) * BIAS_TILE + threadIdx.x * 8, 1, rounded<T>(values));
}
