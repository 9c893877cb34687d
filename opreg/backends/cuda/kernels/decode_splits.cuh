// The partial results of warps and blocks that have divided a sequence's keys (split-KV, as in Flash-Decoding).
//
// Constants: ROWS, the most rows that a tile has; those of varlen.cuh.
#pragma once
#include "online_softmax.cuh"

constexpr int BLOCK_M = 16;
constexpr int ROW_ITEMS = HEAD_DIM_V / 4, ITEMS = ROWS * ROW_ITEMS;  // an item is four channels of a row's result

// An item's online softmax over some of the keys.
struct alignas(8) Partial {
  float values[4] = {}, row_max = LOWEST, row_sum = 0.f;

  template <int COUNT> static Partial sum(const Partial (&terms)[COUNT]) {
    Partial total;
    UNROLLED(t, COUNT) total.row_max = fmaxf(total.row_max, terms[t].row_max);
    UNROLLED(t, COUNT) {
      const float rescale = exp_shifted(terms[t].row_max, total.row_max);
      UNROLLED(i, 4) total.values[i] = fmaf(terms[t].values[i], rescale, total.values[i]);
      total.row_sum = fmaf(terms[t].row_sum, rescale, total.row_sum);
    }
    return total;
  }

  // Adds up the partials of neighbouring lanes, in groups of a power of two.
  void add_across(int lanes) {
    const float own_max = row_max;
    for (int distance = 1; distance < lanes; distance *= 2) row_max = fmaxf(row_max, __shfl_xor_sync(~0u, row_max, distance));
    const float rescale = exp_shifted(own_max, row_max);
    UNROLLED(i, 4) values[i] *= rescale;
    row_sum *= rescale;
    for (int distance = 1; distance < lanes; distance *= 2) {
      UNROLLED(i, 4) values[i] += __shfl_xor_sync(~0u, values[i], distance);
      row_sum += __shfl_xor_sync(~0u, row_sum, distance);
    }
  }

  // Stores the result, once this covers all the keys.
  void finish(const Output& output, const RowTile& tile, int item) const {
    const int row = item / ROW_ITEMS, channel = item % ROW_ITEMS * 4;
    if (!tile.has(row)) return;
    const float factor = output.normalizer(tile, row, row_max, row_sum, channel == 0);
    float result[4];
    UNROLLED(i, 4) result[i] = values[i] * factor;
    store<true>(output.out.at(tile, row), channel, 1, rounded<T>(result));
  }
};

// A `Partial` on its way to another block of the same launch, in global memory.
//
// A flag would need a fence and a second trip to the L2, and a launch to clear it. Instead each atomic access carries a
// seal of 64 bits, which uninitialised memory does not hold: the one reader breaks it before the launch ends.
class Mailbox {
  static constexpr u64 SEAL = 0xffb1'9c4e'd27a'63f5;
  uint4 parts[3];

  static u64 joined(float low, float high) { return u64(__float_as_uint(high)) << 32 | __float_as_uint(low); }

 public:
  void send(const Partial& partial) {
    UNROLLED(i, 2) store_relaxed(parts + i, joined(partial.values[2 * i], partial.values[2 * i + 1]), SEAL);
    store_relaxed(parts + 2, joined(partial.row_max, partial.row_sum), SEAL);
  }

  // Returns whether all of it had arrived.
  bool read(Partial& partial) const {
    u64 pairs[3], seals[3];
    UNROLLED(i, 3) load_relaxed(parts + i, pairs[i], seals[i]);
    auto at = [&](int i) { return __uint_as_float(pairs[i / 2] >> i % 2 * 32); };
    partial = {{at(0), at(1), at(2), at(3)}, at(4), at(5)};
    return (seals[0] == SEAL) & (seals[1] == SEAL) & (seals[2] == SEAL);
  }

  void clear() { UNROLLED(i, 3) store_relaxed(parts + i, 0, 0); }
};
