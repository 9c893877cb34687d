// What all kernels share: moving runs of elements, and dividing indices.
// The compiler includes this file, then declares a variant's constants, then includes the kernel's own file.
#pragma once
#include "hardware.cuh"

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

constexpr float LOG2E = 1.4426950408889634f;
inline float infinity() { return __uint_as_float(0x7f800000u); }
// Subtracts before it scales, because a score may be the lowest float.
inline float exp_below(float score, float peak) { return fast_exp2((score - peak) * LOG2E); }

// N consecutive elements in registers, as they lie in memory: two to a word for the half types.
template <class T, int N> struct Run {
  static constexpr int BYTES = N * sizeof(T);
  u32 words[(BYTES + 3) / 4];

  // An element of an integer type, as a mask.
  bool nonzero(int i) const {
    if constexpr (sizeof(T) == 8) return words[2 * i] | words[2 * i + 1];
    else return words[i * sizeof(T) / 4] & (~0u >> 32 - 8 * sizeof(T)) << i * sizeof(T) % 4 * 8;
  }

  float operator[](int i) const {
    if constexpr (same_type<T, float>) return __uint_as_float(words[i]);
    else if constexpr (same_type<T, half>) return half_to_float(words[i / 2] >> i % 2 * 16);
    else if constexpr (same_type<T, bfloat16>) return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    else return nonzero(i);
  }
};

// An operand that a call leaves out. Its elements are -0, which the compiler knows that adding changes nothing.
struct Absent {};
template <int N> struct Run<Absent, N> {
  bool nonzero(int) const { return true; }
  float operator[](int) const { return -0.f; }
};

// What the compiler knows of an operand: its type, and whether its rows are PACKED (see `load`).
template <class T, bool PACKED> struct Slot {
  using type = T;
  static constexpr bool packed = PACKED, present = !same_type<T, Absent>;
};

template <class T> float round_to(float value) {
  if constexpr (same_type<T, half>) return half_to_float(round_two(T{}, value, 0.f));
  if constexpr (same_type<T, bfloat16>) return __uint_as_float(round_two(T{}, 0.f, value));
  if constexpr (same_type<T, float>) return value;
}

template <class T, int N> Run<T, N> rounded(const float (&values)[N]) {
  Run<T, N> run;
  if constexpr (same_type<T, float>) {
    UNROLLED(i, N) run.words[i] = __float_as_uint(values[i]);
  } else {
    UNROLLED(i, (N + 1) / 2) run.words[i] = round_two(T{}, values[2 * i], values[N > 1 ? 2 * i + 1 : 0]);
  }
  return run;
}

// Elements `at .. at + N` of a row, or zeros unless `live`. A PACKED row has step 1 and is aligned for accesses of up to
// 16 bytes. Any other is read element by element, which costs instructions but, thanks to the L1, no more traffic.
template <int N, bool PACKED, class T> Run<T, N> load(const T* row, i64 at, i64 step, bool live = true) {
  constexpr int BYTES = Run<T, N>::BYTES;
  Run<T, N> run = {};
  if constexpr (PACKED) {
    UNROLLED(i, (BYTES + 15) / 16) {
      load_if<(BYTES < 16 ? BYTES : 16)>(live, reinterpret_cast<const uint4*>(row + at) + i, run.words + 4 * i);
    }
  } else {
    constexpr int WORDS = (sizeof(T) + 3) / 4;
    u32 elements[N][WORDS] = {};
    UNROLLED(i, N) load_if<sizeof(T)>(live, row + (at + i) * step, elements[i]);
    UNROLLED(i, N) UNROLLED(w, WORDS) run.words[i * sizeof(T) / 4 + w] |= elements[i][w] << i * sizeof(T) % 4 * 8;
  }
  return run;
}

template <bool PACKED, class T, int N> void store(T* row, i64 at, i64 step, const Run<T, N>& run, bool live = true) {
  constexpr int BYTES = Run<T, N>::BYTES;
  if constexpr (PACKED) {
    UNROLLED(i, (BYTES + 15) / 16) {
      store_if<(BYTES < 16 ? BYTES : 16)>(live, reinterpret_cast<uint4*>(row + at) + i, run.words + 4 * i);
    }
  } else {
    UNROLLED(i, N) {
      const u32 element = run.words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
      store_if<sizeof(T)>(live, row + (at + i) * step, &element);
    }
  }
}

// Division by a size that the host knows, exact for any index that is not negative. It takes about a tenth of the
// instructions of `/`.
struct Divider {
  i64 size;
  u64 magic;
  i64 shift;

  // Replaces `index`, an int or an i64, by the quotient, and returns the remainder.
  template <class I> I peel(I& index) const {
    I quotient;
    if constexpr (sizeof(I) == 8) quotient = __umul64hi(2 * u64(index), magic) >> shift;
    else quotient = __umulhi(2 * u32(index), (magic + 0xffffffffu) >> 32) >> shift;
    const I remainder = index - quotient * I(size);
    index = quotient;
    return remainder;
  }
};
