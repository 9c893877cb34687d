// Copies a bias of any strides into tiles.
//
// Constants: BACKWARD; those of attention_bias.cuh.

#include "attention_bias.cuh"

struct Args {
  Bias* tiles;
  float4* sums;  // the backward's copies of the bias's gradient, which this kernel zeroes
  Tensors<1> biases;
  BiasTiling tiling;
  i64 row_step, column_step, copies;
};

KERNEL(512) attention_bias(const __grid_constant__ Args args) {
  const auto position = args.tiling.position();
  const Bias* bias = args.biases.row<OperandType<Bias, true>>(0, args.biases.coord(position.matrix)).start;
  pdl_wait(bias);
  float values[8];
  UNROLLED(i, 8) {
    const int row = position.row(i), column = position.column(i);
    const bool inside = row < args.tiling.rows && column < args.tiling.columns;
    values[i] = load<1, true>(bias, row * args.row_step + column * args.column_step, 1, inside)[0];
  }
  for (i64 copy = 0; copy < args.copies; ++copy) {
    UNROLLED(i, 2) args.sums[(copy * gridDim.x + blockIdx.x) * (BIAS_TILE / 4) + 512 * i + threadIdx.x] = {};
  }
  if (BACKWARD) UNROLLED(i, 8) values[i] = without_nan(values[i]);
  position.in(args.tiles).store(rounded<Bias>(values));
}
