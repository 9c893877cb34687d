// The last step of a weight's or bias's gradient: adds up the float32 partial sums that the backward kernel's blocks
// left, one row each. A second launch with a fixed order is deterministic, which atomics would not be.
//
// Constants: the operands First and Second, whose partial sums lie side by side; THREADS_X along the columns and
// THREADS_Y down them; UNROLL, a thread's loads in flight.

constexpr int RANK = 1, VEC = 1, THREADS = THREADS_X * THREADS_Y;
using Index = i64;
#include "tensors.cuh"

struct Args {
  const float* partials;
  typename First::type* first;
  typename Second::type* second;
  i64 splits, first_width, columns;
};

KERNEL(THREADS) column_sums(const __grid_constant__ Args args) {
  const i64 start = i64(blockIdx.x) * THREADS_X, column = start + threadIdx.x;
  float sum[1][1] = {};
  pdl_wait();
  for (i64 top = threadIdx.y; top < args.splits && column < args.columns; top += UNROLL * THREADS_Y) {
    float terms[UNROLL];
    UNROLLED(i, UNROLL) {
      const i64 split = top + i * THREADS_Y;
      terms[i] = load<1, true>(args.partials + split * args.columns, column, 1, split < args.splits)[0];
    }
    UNROLLED(i, UNROLL) sum[0][0] += terms[i];
  }
  auto store_sum = [&](int offset, float total) {
    const i64 at = start + offset;
    Row<First>{args.first}.store_one({at, at < args.first_width}, total);
    Row<Second>{args.second}.store_one({at - args.first_width, args.first_width <= at && at < args.columns}, total);
  };
  sum_over_y<THREADS>(sum, store_sum, {THREADS_X, THREADS_Y});
}
