// The layout of a tensor-core accumulator. A warp has 16 rows with mma.sync, and a warpgroup 64 with wgmma.
//
// Of every 8 columns, a thread has two neighbours in each of two rows that are 8 apart: its element 4j + 2h + e is in
// row `first_row() + 8h` of the warpgroup, and column 8j + `first_column()` + e.
#pragma once

inline int first_row(u32 thread = threadIdx.x) { return thread % 128 / 32 * 16 + thread % 32 / 4; }
inline int first_column(u32 thread = threadIdx.x) { return thread % 4 * 2; }

// Reduces over a quad, the four threads that share a row of the accumulator.
template <class Op> float quad_reduce(float value, Op op) {
  value = op(value, __shfl_xor_sync(~0u, value, 1));
  return op(value, __shfl_xor_sync(~0u, value, 2));
}
inline float quad_sum(float value) { return quad_reduce(value, [](float a, float b) { return a + b; }); }
inline float quad_max(float value) { return quad_reduce(value, [](float a, float b) { return fmaxf(a, b); }); }

// COUNT consecutive registers of an array, as the array that one instruction takes.
template <int COUNT, class U> auto& slice(U* registers, int first) { return reinterpret_cast<U(&)[COUNT]>(registers[first]); }
