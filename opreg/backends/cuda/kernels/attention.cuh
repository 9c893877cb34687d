// What the three passes of Hopper attention share: their operands in shared memory and in registers, and the exponential.
//
// With heads this small the matmuls are cheap, and the limit is the work on each score: its exponential, a few other
// instructions, and any load. So the mask is the addend of a multiplication that is needed anyway, a shared bias arrives
// in the accumulator's layout (attention_bias.cuh), and no running maximum is kept unless a row needs one.
//
// Constants: T; HEAD_SIZE, a multiple of 8; those of attention_bias.cuh.
#pragma once
#include "attention_bias.cuh"
#include "opreg/wgmma_widths.cuh"

constexpr int D = ceil_div(HEAD_SIZE, 16) * 16;  // the channels that the matmuls take. Those past HEAD_SIZE are zeros

// A float for each of 64 columns, ordered so that one load brings a thread's four of every 16.
struct ColumnValues {
  alignas(16) Vec<float, 4> vecs[16];

  float& operator[](u32 column) {
    return reinterpret_cast<float*>(vecs)[column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2];
  }
  // The value for a thread's accumulator element i, in the columns from `first` on.
  float operator()(int first, int i) const { return vecs[(first / 16 + i / 8) * 4 + threadIdx.x % 4][i % 8 / 4 * 2 + i % 2]; }
};

// What each of 64 keys adds to its scores: its own bias, if there is one, or -inf where it is masked.
struct KeyTerms {
  ColumnValues plain, base2;

  void set(int key, float term) { plain[key] = term, base2[key] = term * LOG2E; }
};

// What the pass for dq leaves to the pass for dk and dv, for each 64 queries. ROW_MAX and LOG_SUM are the two terms of
// the LSE, the second in base 2. DELTA is the dot product of the output and its gradient.
struct QueryStats {
  enum { ROW_MAX, LOG_SUM, DELTA };
  ColumnValues stats[3];
  union {
    bool shifted[4];  // whether any of a warp's 16 queries has a row_max other than 0
    u32 any_shifted;
  };
};

// 64 tokens in shared memory, in wgmma's swizzled layout. It serves matmuls over channels and over tokens.
struct alignas(1024) Tile {
  static constexpr int CHUNKS = D > 32 ? 8 : D / 8;  // 16-byte chunks in a token. The swizzles need a power of two
  uint4 chunks[64 * CHUNKS];

  static bool in_head(int chunk) { return HEAD_SIZE == 8 * CHUNKS || chunk < HEAD_SIZE / 8; }

  static int swizzled(int token, int chunk) { return token * CHUNKS + (chunk ^ token * CHUNKS / 8 % CHUNKS); }

  // wgmma's matrix descriptor for the tile, from that token and chunk on.
  u64 descriptor(int token, int chunk) const {
    constexpr u64 SWIZZLE = CHUNKS == 8 ? 1 : CHUNKS == 4 ? 2 : 3;
    return SWIZZLE << 62 | u64(8 * CHUNKS) << 32 | (shared_address(this) / 16 + token * CHUNKS + chunk);
  }

  // One warp starts to copy COUNT tokens from `first` on, a multiple of 8. Those past `tokens` become zeros.
  template <int COUNT> void load_async(const T* start, Index step, int first, int tokens) {
    constexpr int TOKENS_PER_ACCESS = 32 / CHUNKS;
    const int token = threadIdx.x % 32 / CHUNKS, chunk = threadIdx.x % CHUNKS;
    start += (first + token) * step + chunk * 8;
    if (!in_head(chunk)) tokens = 0;
    UNROLLED(i, COUNT / TOKENS_PER_ACCESS) {
      const int skipped = i * TOKENS_PER_ACCESS;  // the swizzle repeats every 8 tokens
      uint4* to = &chunks[swizzled(token + skipped % 8, chunk) + (first + skipped / 8 * 8) * CHUNKS];
      cp_async(to, start, token + skipped < tokens - first);
      start += TOKENS_PER_ACCESS * step;
      asm("" : "+l"(start));  // or each access's offset would take registers, of which the producer has few
    }
  }
};

// A warpgroup's 64 tokens in registers, as wgmma's A operand.
struct Fragment {
  u32 words[D / 4];

  float operator[](int i) const { return Vec<T, 2>{words[i / 2]}[i % 2]; }

  // Each warp moves its own 16 tokens.
  static u32 offset(int i) {
    return opaque(16 * Tile::swizzled(threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16, 2 * i + threadIdx.x % 32 / 16));
  }
  Fragment() = default;
  explicit Fragment(const Tile& tile) {
    const char* start = reinterpret_cast<const char*>(&tile);
    UNROLLED(i, D / 16) ldmatrix<false>(reinterpret_cast<u32(&)[4]>(words[4 * i]), start + offset(i));
  }
  void store(Tile& tile) const { UNROLLED(i, D / 16) stmatrix(reinterpret_cast<char*>(&tile) + offset(i), words + 4 * i); }

  // Starts the wgmma for scores = this · (the tile's tokens from `first` on)ᵀ.
  template <int COUNT> void times(const Tile& tile, int first, float (&scores)[COUNT]) const {
    UNROLLED(i, D / 16) wgmma<false>(T{}, scores, words + 4 * i, tile.descriptor(first, 2 * i), i > 0);
  }
};

// A warpgroup's 64 x D accumulator.
struct Accumulator {
  float at[D / 2] = {};

  // Starts the wgmma that adds weights · (the tile's tokens from `first` on).
  template <int WORDS> void add(const u32 (&weights)[WORDS], const Tile& tile, int first) {
    UNROLLED(i, WORDS / 4) wgmma<true>(T{}, at, weights + 4 * i, tile.descriptor(first + 16 * i, 0), true);
  }

  // Rounds `value(i, sum)` for each element.
  template <class Value> Fragment rounded(Value value) {
    fence_operand(at);
    Fragment fragment;
    UNROLLED(i, D / 4) fragment.words[i] = round_pair(T{}, value(2 * i, at[2 * i]), value(2 * i + 1, at[2 * i + 1]));
    return fragment;
  }
};

// exp(score + key_term - row_max) / 2^log_sum. Nearly always every row_max is 0, and `shifted` is false. Otherwise the
// sum is rounded as the fallback rounds it, so that a huge bias absorbs the product here too. A term of -0 costs nothing.
inline float exp_score(bool shifted, float score, float key_term, float key_term_base2, float row_max, float log_sum = 0.f) {
  if (shifted) return fast_exp2(fmaf(score + key_term - row_max, LOG2E, -log_sum));
  return fast_exp2(fmaf(score, LOG2E, key_term_base2 - log_sum));
}

// Compiles `body` for each value of a flag, so that its inner loops need no branch.
template <class Body> void specialize(bool value, Body body) {
  if (value) body(true);
  else body(false);
}
