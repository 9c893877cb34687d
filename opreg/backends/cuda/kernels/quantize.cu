// One pass of a quantization (see problems/quantization_tiles.py). A "row" of row_threads.cuh holds one tile.
//
// Constants: the operands X, Given, Q, Scale and Amax; LANES, the vectors in a row of a tile, which is a multiple or a
// factor of THREADS_PER_ROW; SHORT_TILES; and those of row_threads.cuh and quantize_codes.cuh.

#include "quantize_codes.cuh"
#include "row_threads.cuh"

struct Args {
  Tensors<9> tiles;
  i64 limits[4];
  i64 tile_rows, x_pitch, q_pitch;
};

// As integers, magnitudes keep their order, and NaN is the largest.
struct MaxMagnitude {
  static constexpr float IDENTITY = 0.f;
  float operator()(float a, float b) const { return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b))); }
};

template <class T> float amax_of(const Vec<T, VEC> (&values)[VECS_PER_THREAD]) {
  Vec<T, 4 / sizeof(T)> largest = {};
  u32& bits = largest.words[0];
  UNROLLED(u, VECS_PER_THREAD) for (const u32 word : values[u].words) {
    bits = sizeof(T) == 2 && VEC > 1 ? __vmaxu2(bits, word & 0x7fff7fffu) : max(bits, word & (~0u >> 33 - 8 * sizeof(T)));
  }
  return MaxMagnitude{}(largest[0], largest[sizeof(T) == 2]);
}

KERNEL(THREADS, BLOCKS_PER_SM) quantize(const __grid_constant__ Args args) {
  const auto& tiles = args.tiles;
  const i64 tile = i64(blockIdx.x) * ROWS_PER_BLOCK + threadIdx.y;
  const Coord coord = tiles.coord(tile);
  auto x = tiles.row<X>(0, coord);
  const auto given = tiles.row<Given>(1, coord);
  auto q = tiles.row<OperandType<Code, true>>(2, coord);
  const auto scales = tiles.row<Scale>(3, coord);
  const auto amaxes = tiles.row<Amax>(4, coord);
  RowThreads threads;

  // The part of the tile that exists, counted from this thread's first vector.
  const bool exists = tile < tiles.rows;
  const int row = threadIdx.x / LANES, column = threadIdx.x % LANES * VEC;
  auto extent = [&](Index side, int i) {
    if constexpr (SHORT_TILES) UNROLLED(k, 2) side = min(side, Index(args.limits[i + k]) - tiles.offset(5 + i + k, coord));
    return exists ? int(max(side, Index(0))) : 0;
  };
  const int rows = extent(args.tile_rows, 0) - row, columns = extent(tiles.width, 2) - column;
  auto each = [&](auto body) {
    UNROLLED(u, VECS_PER_THREAD) {
      const int down = u * THREADS_PER_ROW / LANES, across = u * THREADS_PER_ROW % LANES * VEC;
      body(u, down, across, down < rows && across < columns);
    }
  };
  x.start += row * args.x_pitch + column * (X::vectorized ? 1 : x.step);
  q.start += row * args.q_pitch + column / PER_BYTE;

  pdl_wait_rows(x, given, q, scales, amaxes);
  VecOf<X> values[VECS_PER_THREAD];
  each([&](int u, int down, int across, bool in_bounds) {
    values[u] = load<VEC, X::vectorized>(x.start + down * args.x_pitch, across, x.step, in_bounds);
  });
  float scale = given.load_one({0, exists})[0];

  const float own_amax = amax_of(values);
  float amax[] = {own_amax};
  constexpr bool SCALE_SHOWS_NAN = !(Given::present && is_fp8<Code>);
  if constexpr (Amax::present || (Scale::present && SCALE_SHOWS_NAN)) threads.reduce(amax, MaxMagnitude{});
  if constexpr (!Given::present) scale = scale_for(amax[0]);
  // If a block has several tiles and one pass, they all store the same scale.
  const Column of_tile = {0, exists && threadIdx.x == 0};
  scales.store_one(of_tile, SCALE_SHOWS_NAN ? nan_unless_finite(amax[0], scale) : scale);
  amaxes.store_one(of_tile, amax[0]);

  if constexpr (Q::present) {
    auto encode_all = [&](auto quotient) {
      each([&](int u, int down, int across, bool in_bounds) {
        float quotients[VEC];
        UNROLLED(i, VEC) quotients[i] = quotient(values[u][i]);
        store<true>(q.start + down * args.q_pitch, across / PER_BYTE, 1, encode(quotients), in_bounds);
      });
    };
    if (is_in_fast_range(own_amax, scale)) encode_all(FastQuotient<Given::present>(scale));
    else encode_all(AnyQuotient{scale});
  }
}
