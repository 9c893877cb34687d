// The general way to draw, for any number of kept tokens: a radix select for each threshold, and one for the token.
#pragma once
#include "sample_cluster.cuh"

constexpr int BIN_BITS = 8, BINS = 1 << BIN_BITS;

// The smallest shift that brings every number up to `largest` below BINS.
inline int bin_shift(u32 largest) { return max(32 - __clz(largest) - BIN_BITS, 0); }

class Histogram {
  // Logits crowd into a few bins, and atomics on one address take turns. So each lane of a half warp has its own copy.
  static constexpr int COPIES = 16;
  static constexpr int TURNS = BINS * COPIES / 4 / THREADS;  // for the block to visit all counters, four at a time

 public:
  struct Shared {
    // Shared memory has no 64-bit atomic addition, other than a loop. So a counter is two words, with a carry.
    alignas(16) u32 low[BINS][COPIES], high[BINS][COPIES];
    u64 prefix[BINS];
  };

  // Must come before the cluster starts.
  Histogram(Shared& memory, Cluster& cluster, const LogitRow& row) : memory(memory), cluster(cluster), row(row) {
    UNROLLED(turn, TURNS) clear(turn * THREADS + threadIdx.x);
  }

  // The highest logit at which the weights from the top add up to more than `target`, or `floor` if none above it does.
  template <class Weigh> float threshold(float floor, float highest, u64 target, Weigh weigh) {
    for (int low = key_of(floor), high = key_of(highest);;) {
      const int shift = bin_shift(u32(high) - u32(low));
      const float ceiling = logit_of(high);
      row.each(logit_of(low), [&](float logit, int) {
        if (logit <= ceiling) add((u32(high) - u32(key_of(logit))) >> shift, weigh(logit));
      });
      const int bin = find(gather(), target, [&](u64) { return target; });
      if (bin < 0) return floor;
      high = u32(high) - (u32(bin) << shift);
      if (shift == 0) return logit_of(high);
      low = u32(high) - min(u32(high) - u32(low), (1u << shift) - 1);
    }
  }

  // Draws among the tokens of at least `floor` and `least_mass`. Now a bin is a stretch of the row.
  void draw(float floor, float uniform, u64 least_mass, const Masses& mass_of, i64& drawn) {
    auto weigh = [&](float logit) { return at_least(mass_of(logit, floor), least_mass); };
    int shift = max(bin_shift(row.lead + row.width - 1), 3);  // a vector lies in one bin
    row.each_vector(floor, [&](const Vec<T, VEC>& logits, int at) {
      u64 sum = 0;
      UNROLLED(i, VEC) sum += weigh(logits[i]);
      add((at + row.lead) >> shift, sum);
    });
    const u64 weight = gather();
    if (cluster.rank > 0) return;
    u64 target;
    int start = (find(weight, target, [&](u64 total) { return draw_target(total, uniform); }) << shift) - row.lead;
    while (1 << shift > 32) {  // cut the stretch into a part for each thread, until a warp can hold it
      const int parts = 1 << min(shift, BIN_BITS);
      shift = max(shift - BIN_BITS, 0);
      u64 sum = 0;
      if (threadIdx.x < parts) {
        for (int i = 0; i < 1 << shift; ++i) sum += weigh(row[start + (int(threadIdx.x) << shift) + i]);
      }
      __syncthreads();
      start += find(sum, target, [&](u64) { return target; }) << shift;
    }
    if (threadIdx.x >= 32) return;
    const u64 mass = weigh(row[start + lane()]), through = warp_prefix(mass);
    if (through - mass <= target && target < through) drawn = start + lane();
  }

 private:
  Shared& memory;
  Cluster& cluster;
  const LogitRow& row;

  static uint4* quads(void* words) { return static_cast<uint4*>(words); }
  void clear(int quad) { quads(memory.low)[quad] = quads(memory.high)[quad] = {}; }

  void add(int bin, u64 weight) {
    const u32 before = atomicAdd(&memory.low[bin][threadIdx.x % COPIES], u32(weight));
    if (const u32 high = (weight + before) >> 32) atomicAdd(&memory.high[bin][threadIdx.x % COPIES], high);
  }

  // Gives each of the first BINS threads the cluster's sum for its bin, and empties the counters.
  u64 gather() {
    using Sums = u64[BINS];
    __syncthreads();
    UNROLLED(turn, TURNS) {
      const int i = turn * THREADS + threadIdx.x;
      const uint4 low = quads(memory.low)[i], high = quads(memory.high)[i];
      clear(i);
      const u64 sum = warp_sum<COPIES / 4>((u64(high.x + high.y + high.z + high.w) << 32) + low.x + low.y + low.z + low.w);
      if (i % (COPIES / 4) == 0) cluster.draft<Sums>()[i / (COPIES / 4)] = sum;
    }
    const auto all = cluster.all_gather<Sums>();
    u64 sum = 0;
    if (threadIdx.x < BINS) UNROLLED(rank, CLUSTER) sum += all[rank][threadIdx.x];
    return sum;
  }

  // The first of BINS threads at which their weights add up to more than `target_of(total)`, or -1. `rest` becomes that
  // target less the weights before the thread.
  template <class Target> int find(u64 weight, u64& rest, Target target_of) {
    constexpr int BIN_WARPS = BINS / 32;
    if (threadIdx.x < BINS) memory.prefix[threadIdx.x] = warp_prefix(weight);
    __syncthreads();
    const u64 own = memory.prefix[lane() % BIN_WARPS * 32 + 31], through = warp_prefix<BIN_WARPS>(own);
    const u64 target = target_of(__shfl_sync(~0u, through, BIN_WARPS - 1));
    const int warp = __ffs(__ballot_sync(~0u, lane() < BIN_WARPS && through > target)) - 1;
    if (warp < 0) return -1;
    rest = target - __shfl_sync(~0u, through - own, warp);
    const int within = __ffs(__ballot_sync(~0u, memory.prefix[32 * warp + lane()] > rest)) - 1;
    if (within > 0) rest -= memory.prefix[32 * warp + within - 1];
    return 32 * warp + within;
  }
};
