// Sorts the pairs by expert, lists their tiles, and builds the matrices' tensor maps.
//
// It is a counting sort, and stable, so that the sums over an expert's pairs repeat. Each warp has a run of pairs. With
// several blocks the kernel runs twice: a COUNTING pass first leaves each block's histogram in global memory.
//
// Constants: COUNTING; THREADS; MAX_EXPERTS; TILE_ROWS, the most pairs in a tile; those of experts.cuh.

#include "experts.cuh"
#include "mapped_tensor.cuh"
#include "warp.cuh"

constexpr int WARPS = THREADS / 32, UNROLL = 4;

struct Args {
  Routing routing;
  SortedPairs sorted;
  int* histograms;  // [blocks, experts]
  MappedTensor mapped[SortedPairs::MAPS];
  i64 block_pairs;  // a multiple of THREADS · UNROLL
};

// The sum of the earlier threads' `own`, on top of `running`, which then gains all the block's.
inline u64 exclusive_scan(u64 own, u64& running) {
  auto& of_warps = shared<u64[WARPS]>();
  const u64 within_warp = warp_prefix(own);
  if (lane() == 31) of_warps[threadIdx.x / 32] = within_warp;
  __syncthreads();
  u64 sum = running + within_warp - own;
  UNROLLED(w, WARPS) sum += w < threadIdx.x / 32 ? of_warps[w] : 0, running += of_warps[w];
  __syncthreads();
  return sum;
}

// A warp calls `visit(pair, expert)` for its run of pairs, 32 at a time.
template <class Visit> void for_each_pair(const Args& args, Visit visit) {
  const u32 run = args.block_pairs / WARPS, first = (blockIdx.x * WARPS + threadIdx.x / 32) * run;
  const u32 end = min(first + run, u32(args.routing.pairs));
  for (u32 at = first; at < end; at += 32 * UNROLL) {
    int experts[UNROLL];
    UNROLLED(u, UNROLL) experts[u] = args.routing.expert(at + 32 * u + lane(), at + 32 * u + lane() < end);
    UNROLLED(u, UNROLL) visit(at + 32 * u + lane(), experts[u]);
  }
}

KERNEL(THREADS) experts_sort(const __grid_constant__ Args args) {
  auto& places = shared<int[WARPS][MAX_EXPERTS]>();  // first each warp's counts, then where its next pairs go
  const int warp = threadIdx.x / 32, experts = args.routing.expert_count;
  const SortedPairs& sorted = args.sorted;
  for (int e = lane(); e < experts; e += 32) places[warp][e] = 0;
  __syncwarp();
  pdl_wait();
  for_each_pair(args, [&](u32, int expert) { if (expert != NO_EXPERT) atomicAdd(&places[warp][expert], 1); });
  __syncthreads();

  u64 running = 0;  // the pairs so far, with the tiles in the high word
  for (int e = threadIdx.x; e - threadIdx.x < experts; e += THREADS) {
    int count = 0, earlier = 0;
    if (e < experts) UNROLLED(w, WARPS) count += places[w][e];
    if (COUNTING) {
      if (e < experts) args.histograms[blockIdx.x * experts + e] = count;
      continue;
    }
    if (e < experts && gridDim.x > 1) {
      count = 0;
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int theirs = args.histograms[block * experts + e];
        count += theirs, earlier += block < blockIdx.x ? theirs : 0;
      }
    }
    const int tiles = ceil_div(count, TILE_ROWS);
    const u64 before = exclusive_scan(u64(tiles) << 32 | count, running);
    if (e >= experts) continue;
    int place = int(before) + earlier;
    UNROLLED(w, WARPS) {
      const int of_warp = places[w][e];
      places[w][e] = place, place += of_warp;
    }
    if (blockIdx.x == 0) sorted.starts[e] = int(before);
    for (int i = blockIdx.x; i < tiles; i += gridDim.x) sorted.tiles[(before >> 32) + i] = {e, i, int(before), count};
  }
  if (COUNTING) return;
  __syncthreads();

  for_each_pair(args, [&](u32 pair, int expert) {
    const u32 peers = __match_any_sync(~0u, expert), rank = __popc(peers & (1u << lane()) - 1);
    const int place = expert == NO_EXPERT ? 0 : places[warp][expert];
    __syncwarp();
    if (expert != NO_EXPERT) {
      sorted.order[place + rank] = pair;
      if (rank == 0) places[warp][expert] = place + __popc(peers);
    }
    __syncwarp();
  });
  if (blockIdx.x > 0) return;
  if (threadIdx.x == 0) sorted.starts[experts] = int(running), sorted.header->tile_count = running >> 32;
  if (threadIdx.x < SortedPairs::PRODUCTS) sorted.header->taken[threadIdx.x] = 0;
  if (warp < SortedPairs::MAPS) args.mapped[warp].build(sorted.header->maps[warp], shared<TensorMap[WARPS]>()[warp]);
}
