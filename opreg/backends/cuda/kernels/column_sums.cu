// The last step of a weight's or bias's gradient: adds up the float32 partial sums that the blocks of the backward
// kernel left, one row each. A second launch in a fixed order repeats bit for bit, which atomics would not.
//
// Constants: First and Second, the results, whose partial sums lie side by side.

constexpr int RANK = 1, N = 1;
#include "tensors.cuh"

struct Args {
  const float* partials;
  typename First::type* first;
  typename Second::type* second;
  i64 parts, first_width, columns;
};

KERNEL(1024) column_sums(const __grid_constant__ Args args) {
  const i64 start = i64(blockIdx.x) * blockDim.x, column = start + threadIdx.x;
  float sum[1] = {};
  await_inputs();
  if (column < args.columns) {
#pragma unroll 8
    for (int part = threadIdx.y; part < args.parts; part += blockDim.y) sum[0] += args.partials[part * args.columns + column];
  }
  sum_down_block<1024>(sum, [&](int offset, float total) {
    const i64 at = start + offset;
    const float value[1] = {total};
    if (at < args.first_width) Row<First>{args.first}.store(at, value);
    else if (at < args.columns) Row<Second>{args.second}.store(at - args.first_width, value);
  });
}
