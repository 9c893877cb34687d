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

// 64 tokens, in wgmma's swizzled layout for rows of this length. It serves products over channels and over tokens.
struct alignas(1024) Tile {
  static constexpr int CHUNKS = D / 8;  // of 16 bytes in a token
  uint4 chunks[64 * CHUNKS];

  static int place(int token, int chunk) { return token * CHUNKS + (chunk ^ token * CHUNKS / 8 % CHUNKS); }

  // Describes the tile to wgmma, from that token and chunk on.
  u64 from(int token, int chunk) const {
    constexpr u64 SWIZZLE = CHUNKS == 8 ? 1 : CHUNKS == 4 ? 2 : 3;
    return SWIZZLE << 62 | u64(8 * CHUNKS) << 32 | (shared_address(this) / 16 + token * CHUNKS + chunk);
  }

  // One warp starts to copy the tile. Tokens past `tokens` become zeros.
  void fetch(const T* start, Index step, int tokens) {
    constexpr int AT_ONCE = 32 / CHUNKS;
    const int token = threadIdx.x % 32 / CHUNKS, chunk = threadIdx.x % CHUNKS;
    start += token * step + chunk * 8;
    UNROLLED(turn, 64 / AT_ONCE) {
      const int skipped = turn * AT_ONCE;  // the swizzle repeats every 8 tokens
      copy_async(&chunks[place(token + skipped % 8, chunk) + skipped / 8 * 8 * CHUNKS], start, token + skipped < tokens);
      start += AT_ONCE * step;
    }
  }
};

constexpr u32 ONE = same_type<T, half> ? 0x3c00 : 0x3f80, MINUS_INFINITY = same_type<T, half> ? 0xfc00 : 0xff80;

// The left side of the product below. A shuffle hides that its words are equal, or they would be copied for each use.
struct Ones {
  u32 words[4];
  Ones() { UNROLLED(i, 4) words[i] = __shfl_xor_sync(~0u, first_column() ? 0u : ONE, 4 * (i + 1)); }
};

// The mask as one more channel of the keys: 0 or -inf, which a channel of ones in the queries picks up.
struct MaskTile {
  uint4 keys[64];

  // One warp loads the mask of 64 keys, and sets the tile from it later.
  struct Loaded {
    RunOf<Mask> runs[2];
    int keys;

    Loaded(const Row<Mask>& mask, int first, int keys) : keys(keys) {
      UNROLLED(i, 2) runs[i] = mask.load({first + 32 * i + threadIdx.x % 32, int(32 * i + threadIdx.x % 32) < keys});
    }
  };

  void set(const Loaded& mask) {
    UNROLLED(i, 2) {
      const int key = 32 * i + threadIdx.x % 32;
      keys[key] = {key < mask.keys && mask.runs[i].nonzero(0) ? 0u : MINUS_INFINITY, 0, 0, 0};
    }
    show_to_products();
  }

  template <int COUNT> void add_to(float (&scores)[COUNT], const Ones& ones, int first_key) const {
    // Without a swizzle: 128 bytes from 8 keys to the next, and the same bytes for both halves of the 16 channels.
    product<false>(T{}, scores, ones.words, u64(8) << 32 | (shared_address(this) / 16 + first_key), true);
  }
};

// Stages that copying warps fill and that computing warps use, in a circle.
template <class Stage, int STAGES> struct Ring {
  Stage stages[STAGES];
  Barrier full[STAGES], empty[STAGES];

  void open(int thread, int arrivals_to_fill, int using_warps) {
    if (thread < STAGES) full[thread].open(arrivals_to_fill), empty[thread].open(using_warps);
  }

  struct Cursor {
    Ring& ring;
    int at = 0, lap = 0;

    Stage& when_empty() const { return ring.empty[at].wait(lap - 1), ring.stages[at]; }
    Barrier& filled() const { return ring.full[at]; }
    const Stage& when_full() const { return ring.full[at].wait(lap), ring.stages[at]; }
    void release(int stage) const {
      __syncwarp();
      if (threadIdx.x % 32 == 0) ring.empty[stage].arrive();
    }
    // Returns the stage that it leaves.
    int advance() {
      const int left = at;
      if (++at == STAGES) at = 0, ++lap;
      return left;
    }
  };
};

// A block has computing warpgroups, and last a copying one. Beside four, that must give them its registers.
constexpr int COPYING_REGISTERS = 32, COMPUTING_REGISTERS = 112;

// Read from one lane, so that the compiler knows it for the same in all and keeps what follows in uniform registers.
inline int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// A warpgroup's 64 tokens in registers, as the left side of products.
struct Held {
  u32 words[D / 4];

  void load(const Tile& tile) {
    const int lane = threadIdx.x % 32, token = threadIdx.x % 128 / 32 * 16 + lane % 16;
    UNROLLED(i, D / 16) {
      load_matrices<false>(reinterpret_cast<u32(&)[4]>(words[4 * i]), &tile.chunks[Tile::place(token, 2 * i + lane / 16)]);
    }
  }

  // Starts scores = these · (the tile's tokens from `first` on)ᵀ.
  template <int COUNT> void times(const Tile& tile, int first, float (&scores)[COUNT]) const {
    UNROLLED(i, D / 16) product<false>(T{}, scores, words + 4 * i, tile.from(first, 2 * i), i > 0);
  }
};

// A warpgroup's 64 x D sums.
struct Sums {
  float at[D / 2] = {};

  // Starts to add weights · (the tile's tokens from `first` on).
  template <int WORDS> void add(const u32 (&weights)[WORDS], const Tile& tile, int first) {
    UNROLLED(i, WORDS / 4) product<true>(T{}, at, weights + 4 * i, tile.from(first + 16 * i, 0), true);
  }

  // A factor of 0 stores zeros, whatever the sums are.
  void store(T* start, Index step, int tokens, const float (&factors)[2]) {
    settled(at);
    UNROLLED(h, 2) {
      const int token = first_row() + 8 * h;
      T* row = start + (token * step + first_column());
      UNROLLED(j, D / 8) {
        const u32 word = round_two(T{}, at[4 * j + 2 * h] * factors[h], at[4 * j + 2 * h + 1] * factors[h]);
        const u32 stored = factors[h] == 0.f ? 0u : word;
        store_if<4>(token < tokens, row + 8 * j, &stored);
      }
    }
  }
};

template <int COUNT> void load_bias(BiasRun (&bias)[COUNT], const T* tile, int first) {
  UNROLLED(i, COUNT) bias[i] = load<8, true>(tile, (first / 16 + i) * 1024, 1);
}

// One warp starts to copy them.
inline void fetch(Normalizers& to, const Normalizers& from) {
  UNROLLED(i, 2) {
    const int chunk = 32 * i + threadIdx.x % 32;
    if (chunk < sizeof(to) / 16) copy_async(reinterpret_cast<uint4*>(&to) + chunk, reinterpret_cast<const uint4*>(&from) + chunk, true);
  }
}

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
