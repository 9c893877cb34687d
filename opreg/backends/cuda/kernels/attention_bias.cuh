// The two ways in which attention's pair bias reaches the accumulator's layout (accumulator.cuh).
//
// As a rule it is first copied into tiles of 64 x 64 that have that layout, which a thread reads with 16-byte loads and
// no bounds checks. A bias that only one batch reads would not repay the copy, and goes through shared memory instead.
//
// Constants: Bias, its type; RANK and Index.
#pragma once

constexpr int VEC = 1, BLOCK_M = 128, BLOCK_N = 64;  // a block holds BLOCK_M rows, and takes BLOCK_N columns at a time
#include "accumulator.cuh"
#include "tensors.cuh"

constexpr int BIAS_TILE = 64 * BLOCK_N;

// One thread's elements of a row of tiles. The 128 threads of a warpgroup take turns, with 16 bytes each.
template <class U> struct Tiled {
  static constexpr int N = 16 / sizeof(U);
  U* start;

  Tiled(U* tiles, i64 tile, int thread) : start(tiles + (tile * BIAS_TILE + thread * N)) {}
  void advance(int columns) { start += 64 * columns; }
  // Of accumulator element i, a multiple of N.
  U* address(int i) const { return start + 128 * i; }

  template <int COUNT> auto load(bool predicate = true) const {
    Vec<decltype(unqualified(*start)), COUNT> values = {};
    UNROLLED(i, COUNT / N) load_if<16>(predicate, address(i * N), values.words + 4 * i);
    return values;
  }
  template <int COUNT> void store(const Vec<U, COUNT>& values) const {
    UNROLLED(i, COUNT / N) store_if<16>(true, address(i * N), values.words + 4 * i);
  }
};

// The backward takes NaN and +inf in the bias as 0. Under the mask they must not spread, and elsewhere they have
// already made row_stats NaN.
inline float without_nan(float bias) { return bias < infinity() ? bias : 0.f; }

// How the bias is divided into tiles, for kernels of 512 threads a tile, in which each thread moves 8 elements.
struct BiasTiling {
  i64 rows, columns;
  FastDivmod row_tiles, column_tiles;
  FastDivmod interleaved;  // the matrices whose elements alternate in memory. Neighbouring threads take one each

  struct Position {
    i64 matrix, tile;
    int thread, slice, top, left;  // a slice is 16 columns of a tile

    int row(int i) const { return top + i / 2 % 2 * 8; }
    int column(int i) const { return left + i / 4 * 8 + i % 2; }
    template <class U> Tiled<U> in(U* tiles) const {
      Tiled<U> elements(tiles, tile, thread);
      elements.advance(16 * slice);
      return elements;
    }
  };
  Position position() const {
    i64 index = i64(blockIdx.x) * 512 + threadIdx.x;
    const int inner = interleaved.divmod(index), thread = index & 127, slice = index >> 7 & 3;
    int outer = index >> 9;
    const int across = column_tiles.divmod(outer), down = row_tiles.divmod(outer);
    const i64 matrix = outer * interleaved.divisor + inner;
    const i64 tile = (matrix * row_tiles.divisor + down) * column_tiles.divisor + across;
    return {matrix, tile, thread, slice, down * 64 + first_row(thread), across * BLOCK_N + slice * 16 + first_column(thread)};
  }
};

// Part of a bias whose rows are contiguous and 16-byte aligned, in shared memory.
template <int QUERIES, int KEYS> struct StagedBias {
  alignas(16) Bias at[QUERIES][KEYS + 8];  // the padding spreads a column over the banks

  // One warpgroup starts the copy. Elements past `queries` or `keys` become zeros.
  void load_async(const Bias* start, Index step, int queries, int keys) {
    constexpr int N = 16 / sizeof(Bias), ROWS_PER_ACCESS = 128 * N / KEYS;
    const int query = threadIdx.x % 128 * N / KEYS, key = threadIdx.x * N % KEYS;
    start += query * step + key;
    if (key >= keys) queries = 0;
#pragma unroll 8
    for (int skipped = 0; skipped < QUERIES; skipped += ROWS_PER_ACCESS, start += ROWS_PER_ACCESS * step) {
      cp_async(&at[query + skipped][key], start, query + skipped < queries);
    }
  }

  float operator()(int query, int key) const {
    if constexpr (same_type<Bias, float>) return reinterpret_cast<const float&>(at[query][key]);
    else return Vec<Bias, 1>{reinterpret_cast<const u16&>(at[query][key])}[0];
  }
};
