// Which keys a cluster of paged_decode.cu attends to: its *share*. A share has a cluster for each key head, so these read
// neighbouring memory at the same time.
//
// The host does not know the lengths, only a bound. If no sequence can hold the others up, a share is one row tile.
// Otherwise the launch is BALANCED, as in Stream-K: the key tiles of all sequences lie end to end, and are cut into
// equal shares.
//
// Constants: BALANCED and BLOCK_N; those of decode_splits.cuh.
#pragma once
#include "decode_splits.cuh"

constexpr int ROW_TILES = ceil_div(GROUP, BLOCK_M);  // of a sequence with one query

// Costs, as the key tiles that a block reads in the same time. It is better to overrate a start than to underrate it:
// the blocks that end early leave their bandwidth to the others.
constexpr int TILE_BYTES = BLOCK_N * (K_BYTES + V_BYTES);
constexpr int START_COST = ceil_div(160 << 10, TILE_BYTES);  // of starting a row tile
constexpr int CUT_COST = ceil_div(320 << 10, TILE_BYTES);    // of finding the cuts and joining the pieces

// The part of a row tile that lies in one share.
struct Piece {
  RowTile tile;
  int earlier_shares;  // that have keys of the tile
  bool is_last;        // whether no later share has any
};

// A place on a line on which the sequences lie end to end.
struct Place {
  int sequence;
  i64 offset;
};

// A warp finds the point `target(the line's length)`, where sequence b is `length(b)` long. In each round a lane adds up
// a 32nd of the sequences that are left. A point past the end counts from the start of the last sequence.
template <class Length, class Target> Place find_place(int sequences, Length length, Target target) {
  const int lane = threadIdx.x % 32;
  Place place = {0, -1};
  int left = sequences;
  do {
    const int each = ceil_div(left, 32), first = place.sequence + lane * each, count = min(each, left - lane * each);
    i64 own = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) own += length(first + i);
    i64 through = own;
    UNROLLED(step, 5) {
      const i64 earlier = __shfl_up_sync(~0u, through, 1 << step);
      if (lane >= 1 << step) through += earlier;
    }
    if (place.offset < 0) place.offset = target(__shfl_sync(~0u, through, 31));
    const int passed = __popc(__ballot_sync(~0u, through <= place.offset && (lane + 1) * each < left));
    place = {place.sequence + passed * each, place.offset - __shfl_sync(~0u, through - own, passed)};
    left = min(each, left - passed * each);
  } while (left > 1);
  return place;
}

class Share {
  const Batch& batch;
  const int number, kv_head, cluster_size;
  const int start_cost = START_COST * cluster_size;

  // Each row tile of a sequence counts as long as all the keys that any of them sees.
  int tile_cost(const Sequence& sequence) const {
    return start_cost + batch.tile(sequence, 0, 0, sequence.queries * GROUP).key_tiles(BLOCK_N);
  }

  Sequence read(int b) {
    const Sequence sequence = batch[b];
    sequences_are_valid &= sequence.is_valid;
    return sequence;
  }

  // Whether each of a few sequences can be a share, because none is so long that cutting it would save time.
  bool needs_no_cuts(int shares) {
    if (CuSeqlens::present || GROUP > BLOCK_M || batch.count() > min(shares, 32)) return false;
    const int lane = threadIdx.x % 32, own = tile_cost(read(min(lane, batch.count() - 1))) - start_cost;
    const u32 total = __reduce_add_sync(~0u, lane < batch.count() ? own : 0);
    return __all_sync(~0u, i64(own - CUT_COST * cluster_size) * shares <= total);
  }

 public:
  bool sequences_are_valid = true;

  Share(const Batch& batch, int number, int kv_head, int cluster_size)
      : batch(batch), number(number), kv_head(kv_head), cluster_size(cluster_size) {}

  // Calls `visit(piece)` for each piece.
  template <class Visit> void for_each_piece(const FastDivmod& shares, Visit visit) {
    if (!BALANCED || needs_no_cuts(shares.divisor)) {
      if (BALANCED && number >= batch.count()) return;
      return visit({batch.tile(read(number / ROW_TILES), kv_head, number % ROW_TILES * BLOCK_M, BLOCK_M), 0, true});
    }
    i64 size;
    auto [b, offset] = find_place(
        batch.count(),
        [&](int b) {
          const Sequence sequence = read(b);
          return i64(sequence.row_tiles(BLOCK_M)) * tile_cost(sequence);
        },
        [&](i64 total) {
          shares.divmod(total);
          size = max(total + 1, i64(2 * start_cost));
          return number * size;
        });

    // `offset` is where the share starts, counted from the start of the current row tile.
    for (; b < batch.count() && offset + size > 0; ++b) {
      const Sequence sequence = read(b);
      const int cost = tile_cost(sequence), row_tiles = sequence.row_tiles(BLOCK_M);
      for (int i = 0; i < row_tiles && offset + size > 0; ++i, offset -= cost) {
        // The piece's key tiles. A share that ends within the cost of the start leaves the row tile to the next.
        const int from = clamped(offset - start_cost, cost), to = clamped(offset + size - start_cost, cost - start_cost);
        const bool is_last = offset + size >= cost;
        if (offset >= cost || (to == 0 && !is_last)) continue;
        RowTile tile = batch.tile(sequence, kv_head, i * BLOCK_M, BLOCK_M);
        tile.end = min(tile.end, tile.start + to * BLOCK_N);
        tile.start += from * BLOCK_N;
        visit({tile, ceil_div(from, clamped(size, cost + 1)), is_last});
      }
    }
  }
};
