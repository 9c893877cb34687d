// The reverse of attention_bias.cu, for the gradient: adds up the tiled float32 copies, and rounds them into rows.

#include "attention_bias.cuh"

struct Args {
  const float* sums;
  Bias* gradient;
  BiasTiling tiling;
  i64 copies;
};

KERNEL(512) attention_bias_gradient(const __grid_constant__ Args args) {
  const auto position = args.tiling.position();
  Tiled<const float> sums = position.in(args.sums);
  pdl_wait(sums.start);
  float values[8] = {};
  for (i64 copy = 0; copy < args.copies; ++copy, sums.start += i64(gridDim.x) * BIAS_TILE) {
    const Vec<float, 8> terms = sums.load<8>();
    UNROLLED(i, 8) values[i] += terms[i];
  }
  UNROLLED(i, 8) {
    const i64 rows = args.tiling.rows, columns = args.tiling.columns, row = position.row(i), column = position.column(i);
    const i64 at = (position.matrix * rows + row) * columns + column;
    store<true>(args.gradient, at, 1, rounded<Bias, 1>({values[i]}), row < rows && column < columns);
  }
}
