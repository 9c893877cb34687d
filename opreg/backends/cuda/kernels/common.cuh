// What all kernels share: moving runs of elements, and dividing indices.
// The compiler includes this file, then declares a variant's constants, then includes the kernel's own file.
#pragma once
#include "hardware.cuh"

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

// N consecutive elements in registers, as they lie in memory: two to a word for the half types.
template <class T, int N> struct Run {
  static constexpr int BYTES = N * sizeof(T);
  u32 words[(BYTES + 3) / 4];

  float operator[](int i) const {
    if constexpr (same_type<T, float>) return __uint_as_float(words[i]);
    if constexpr (same_type<T, bool>) return words[i / 4] >> i % 4 * 8 & 0xff ? 1.f : 0.f;
    if constexpr (same_type<T, half>) return half_to_float(words[i / 2] >> i % 2 * 16);
    if constexpr (same_type<T, bfloat16>) return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
};

// An operand that a call leaves out. Its elements are -0, which the compiler knows that adding changes nothing.
struct Absent {};
template <int N> struct Run<Absent, N> {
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

template <int BYTES> struct AccessOf { using type = uint4; };
template <> struct AccessOf<8> { using type = uint2; };
template <> struct AccessOf<4> { using type = u32; };
template <> struct AccessOf<2> { using type = u16; };
template <> struct AccessOf<1> { using type = unsigned char; };
template <int BYTES> using Access = typename AccessOf<BYTES>::type;

// Elements `at .. at + N` of a row. A PACKED row has step 1 and is aligned for accesses of up to 16 bytes. Any
// other is read element by element, which costs instructions but, thanks to the L1, no more traffic.
template <int N, bool PACKED, class T> Run<T, N> load(const T* row, i64 at, i64 step = 1) {
  constexpr int BYTES = Run<T, N>::BYTES;
  Run<T, N> run = {};
  if constexpr (PACKED && BYTES >= 8) {
    UNROLLED(i, (BYTES + 15) / 16) {
      const auto piece = reinterpret_cast<const Access<BYTES>*>(row + at)[i];
      run.words[4 * i] = piece.x, run.words[4 * i + 1] = piece.y;
      if constexpr (BYTES >= 16) run.words[4 * i + 2] = piece.z, run.words[4 * i + 3] = piece.w;
    }
  } else if constexpr (PACKED) {
    run.words[0] = *reinterpret_cast<const Access<BYTES>*>(row + at);
  } else {
    UNROLLED(i, N) {
      const u32 element = reinterpret_cast<const Access<sizeof(T)>*>(row)[(at + i) * step];
      run.words[i * sizeof(T) / 4] |= element << i * sizeof(T) % 4 * 8;
    }
  }
  return run;
}

template <bool PACKED, class T, int N> void store(T* row, i64 at, i64 step, const Run<T, N>& run) {
  constexpr int BYTES = Run<T, N>::BYTES;
  const u32* words = run.words;
  if constexpr (PACKED && BYTES >= 16) {
    UNROLLED(i, BYTES / 16) store_16_bytes(reinterpret_cast<uint4*>(row + at) + i, words + 4 * i);
  } else if constexpr (PACKED && BYTES == 8) {
    *reinterpret_cast<uint2*>(row + at) = {words[0], words[1]};
  } else if constexpr (PACKED) {
    *reinterpret_cast<Access<BYTES>*>(row + at) = words[0];
  } else {
    UNROLLED(i, N) {
      reinterpret_cast<Access<sizeof(T)>*>(row)[(at + i) * step] = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    }
  }
}

// Division by a size that the host knows, exact below 2^63. It takes about a tenth of the instructions of `/`, so
// one kernel with 64-bit indices serves tensors of any size.
struct Divider {
  i64 size;
  u64 magic;
  i64 shift;

  // Replaces `index` by the quotient, and returns the remainder.
  i64 peel(i64& index) const {
    const i64 quotient = __umul64hi(2 * u64(index), magic) >> shift;
    const i64 remainder = index - quotient * size;
    index = quotient;
    return remainder;
  }
};
