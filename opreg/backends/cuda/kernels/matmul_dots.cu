// Batched matmul with one thread for each result. For tiny matrices, where latency is all, and for float32.
//
// Constants: the slot Operand; RANK; TF32, to round the operands as tensor cores would.

constexpr int N = 1;
#include "tensors.cuh"

constexpr int IN_FLIGHT = 8;

struct Args {
  Tensors<3> batches;
  i64 a_m, a_k, b_n, b_k, out_m, out_n, k, results;
  Divider m, n;
};

inline float operand(float value) {
  return TF32 && value == value ? __uint_as_float(__float_as_uint(value) + 0x1000 & 0xffffe000u) : value;
}

KERNEL(128) matmul_dots(const __grid_constant__ Args args) {
  i64 batch = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (batch >= args.results) return;
  const i64 n = args.n.peel(batch), m = args.m.peel(batch);
  const Place place = args.batches.place(batch);
  const auto a = args.batches.row<Operand>(0, place), b = args.batches.row<Operand>(1, place);

  await_inputs();
  float sum[1] = {};
  for (i64 start = 0; start < args.k; start += IN_FLIGHT) {
    RunOf<Operand> left[IN_FLIGHT], right[IN_FLIGHT];
    UNROLLED(i, IN_FLIGHT) {
      const i64 k = start + i;
      left[i] = a.load({m * args.a_m + k * args.a_k, k < args.k});
      right[i] = b.load({n * args.b_n + k * args.b_k, k < args.k});
    }
    float part = 0.f;  // short chains lose fewer bits than one long one
    UNROLLED(i, IN_FLIGHT) part = fmaf(operand(left[i][0]), operand(right[i][0]), part);
    sum[0] += part;
  }
  args.batches.row<Operand>(2, place).store({m * args.out_m + n * args.out_n, true}, sum);
}
