// Reductions across a warp, or across each LANES adjacent lanes of it, and a scan. All lanes that have not exited must
// call them.
#pragma once

constexpr float FLOAT_MAX = 3.402823466e38f;

inline int lane() { return threadIdx.x % 32; }

template <int LANES = 32, class V> V warp_sum(V value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (LANES == 32 && same_type<V, int>) return __reduce_add_sync(~0u, value);
#endif
  UNROLLED(i, 5) if (1 << i < LANES) value += __shfl_xor_sync(~0u, value, 1 << i);
  return value;
}

template <int LANES = 32> int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (LANES == 32) return __reduce_max_sync(~0u, value);
#endif
  UNROLLED(i, 5) if (1 << i < LANES) value = max(value, __shfl_xor_sync(~0u, value, 1 << i));
  return value;
}

template <int LANES = 32> int warp_min(int value) { return ~warp_max<LANES>(~value); }

// An integer in the order of the floats, which a warp reduces with one instruction. Both zeros give 0. It leaves out
// the UNSET lowest bits.
template <int UNSET = 0> int ordered(float value) {
  const int bits = __float_as_int(value), size = (bits & 0x7fffffff) >> UNSET;
  return bits < 0 ? -size : size;
}

template <int UNSET = 0> float from_ordered(int key) { return __uint_as_float(u32(key < 0 ? -key : key) << UNSET | key & 0x80000000u); }

template <int LANES = 32> float warp_max(float value) { return from_ordered(warp_max<LANES>(ordered(value))); }

// The inclusive prefix sum over the first LANES lanes.
template <int LANES = 32> u64 warp_prefix(u64 value) {
  UNROLLED(i, 5) if (1 << i < LANES) {
    const u64 lower = __shfl_up_sync(~0u, value, 1 << i);
    if (lane() >= 1 << i) value += lower;
  }
  return value;
}
