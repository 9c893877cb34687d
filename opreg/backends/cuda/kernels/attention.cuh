// What the Hopper attention kernels share.
//
// With heads this small, the products are cheap and the exponentials are the limit: the GPU has time for about eight
// other instructions for each. So the tensor cores also apply the mask, the bias arrives in the order that registers
// need it (attention_bias.cu), and four warpgroups take turns at hiding one another's waits.
//
// A warpgroup holds 64 rows. Of every 8 columns, a thread has two neighbours in each of two rows that are 8 apart: its
// element 4j + 2h + e is in row `first_row() + 8h` and column 8j + `first_column()` + e.
//
// Constants: T; D, the head size; the slot Mask; RANK and Index.
#pragma once

constexpr int N = 1;
#include "tensors.cuh"

constexpr float LOG2E = 1.4426950408889634f;
inline float infinity() { return __uint_as_float(0x7f800000u); }
inline int first_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }
inline int first_column() { return threadIdx.x % 4 * 2; }

enum Operand { Q, K, V, MASK, OUT, STATISTICS, GRAD, FIRST_RESULT, SECOND_RESULT, OPERANDS };

// A bias tile of 64 x 64 is four pieces of 16 columns, and a piece has one run for each thread of a warpgroup.
using BiasRun = Run<T, 8>;
constexpr int BIAS_TILE = 64 * 64;

// What the pass for dq leaves for the later ones, for each 64 queries.
struct alignas(16) Normalizers { float peak[64], logarithm[64], delta[64]; };

struct Call {
  const T* bias;
  Normalizers* normalizers;
  Tensors<OPERANDS> batches;  // an operand's step goes from token to token
  i64 queries, keys, mask_step;
  i64 members, parts;  // the matrices that share a bias, and the blocks that share those

  template <class U = T> U* matrix(int operand, const Place& place) const {
    return static_cast<U*>(batches.data[operand]) + batches.offset(operand, place);
  }
  Index step(int operand) const { return batches.walks[operand].step; }

  Row<Mask> mask(const Place& place) const { return {matrix<Mask::type>(MASK, place), mask_step}; }
};

// An operand for wgmma, from so many times 16 bytes past `origin`. It is made of 8 x 8 blocks of 128 bytes, which lie so
// many times 16 bytes apart along the product's inner and outer dimension.
inline u64 descriptor(const void* origin, u32 start, u32 inner, u32 outer) {
  return u64(outer) << 32 | (shared_address(origin) / 16 + start + (inner << 16));
}

// 64 tokens, as columns of 16 bytes. This one layout serves products over channels and over tokens.
struct Tile {
  static constexpr int CHUNKS = D / 8, PITCH = 64 + 8 / CHUNKS;  // the padding spreads a copy over all banks
  uint4 at[CHUNKS][PITCH];
};

// One thread's share of copying TOKENS tokens into consecutive tiles, among THREADS threads.
template <int TOKENS, int THREADS> struct Copier {
  static constexpr int AT_ONCE = THREADS / Tile::CHUNKS;
  const int token = threadIdx.x % THREADS / Tile::CHUNKS, chunk = threadIdx.x % Tile::CHUNKS;

  Index offset(Index step) const { return token * step + chunk * 8; }

  // `from` includes `offset`. Tokens past `tokens` become zeros.
  void operator()(Tile* tiles, const T* from, Index step, int tokens) const {
    if (AT_ONCE > TOKENS && token >= TOKENS) return;
    UNROLLED(turn, (TOKENS + AT_ONCE - 1) / AT_ONCE) {
      const int skipped = turn * AT_ONCE;
      copy_async(&tiles[skipped / 64].at[chunk][token + skipped % 64], from + skipped * step, token + skipped < tokens);
    }
  }
};

// The mask as one more channel of the keys: 0 or -inf, which a channel of ones in the queries picks up.
struct MaskTile {
  uint4 at[64];

  void set(int key, bool kept) { at[key] = {kept ? 0u : round_two(T{}, -infinity(), 0.f), 0, 0, 0}; }

  template <int COUNT> void add_to(float (&scores)[COUNT], int first_key) const {
    const u32 one = first_column() ? 0u : round_two(T{}, 1.f, 0.f), ones[4] = {one, one, one, one};
    product<false>(T{}, scores, ones, descriptor(this, first_key, 0, 8), true);  // both halves of K read the same
  }
};

// A warpgroup's 64 tokens in registers, as the left side of products.
struct Held {
  u32 words[D / 4];

  void load(const T* start, Index step, int tokens) {
    UNROLLED(i, D / 4) {
      const int token = first_row() + i % 2 * 8;
      words[i] = ::load<2, true>(start, token * step + i / 2 * 8 + first_column(), 1, token < tokens).words[0];
    }
  }

  void load(const Tile& tile) {
    const int lane = threadIdx.x % 32, token = threadIdx.x % 128 / 32 * 16 + lane % 16;
    UNROLLED(i, D / 16) load_matrices<false>(reinterpret_cast<u32(&)[4]>(words[4 * i]), &tile.at[2 * i + lane / 16][token]);
  }

  // Starts scores = these · (the tile's tokens from `first` on)ᵀ.
  template <int COUNT> void times(const Tile& tile, int first, float (&scores)[COUNT]) const {
    UNROLLED(i, D / 16) product<false>(T{}, scores, words + 4 * i, descriptor(&tile, 2 * i * Tile::PITCH + first, Tile::PITCH, 8), i > 0);
  }
};

// A warpgroup's 64 x D sums.
struct Sums {
  float at[D / 2] = {};

  // Starts to add weights · (the tile's tokens from `first` on).
  template <int WORDS> void add(const u32 (&weights)[WORDS], const Tile& tile, int first) {
    UNROLLED(i, WORDS / 4) product<true>(T{}, at, weights + 4 * i, descriptor(&tile, first + 16 * i, 8, Tile::PITCH), true);
  }

  // A factor of 0 stores zeros, whatever the sums are.
  void store(T* start, Index step, int tokens, const float (&factors)[2]) {
    settled(at);
    UNROLLED(i, D / 4) {
      const int token = first_row() + i % 2 * 8;
      const float factor = factors[i % 2];
      const u32 word = factor == 0.f ? 0u : round_two(T{}, at[2 * i] * factor, at[2 * i + 1] * factor);
      store_if<4>(token < tokens, start + (token * step + i / 2 * 8 + first_column()), &word);
    }
  }
};

// Combines the values of the four threads that share a row.
template <class Op> float across_row(float value, Op op) {
  value = op(value, __shfl_xor_sync(~0u, value, 1));
  return op(value, __shfl_xor_sync(~0u, value, 2));
}
inline float row_sum(float value) { return across_row(value, [](float a, float b) { return a + b; }); }

// Rounds as the fallback does, so that a huge bias swallows the product here too.
inline float probability(float product, float scale, float bias, float peak, float logarithm) {
  return fast_exp2(fmaf(fmaf(product, scale, bias) - peak, LOG2E, -logarithm));
}
