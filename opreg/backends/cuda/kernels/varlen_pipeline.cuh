// The parts of a persistent, warp-specialized kernel over row tiles: the list of work, and the queues in shared memory
// through which a producer warpgroup feeds the consumers.
#pragma once
#include "varlen.cuh"

// The TMA can copy keys that lie in one piece, and need no conversion.
constexpr bool USES_TMA = !Table::present && !FP8;

// What varlen_plan.cu writes. Blocks take tiles from it as they become free, which changes no result.
struct WorkList {
  struct Header {
    TensorMap maps[2];  // of the keys and the values, or whichever operands take their place
    u32 listed;
    alignas(128) u32 taken;  // in a cache line of its own, so that `listed` stays in the L1
  };
  RowTile* tiles;
  Header* header;
  i64 capacity;

  // The number of the next tile that no block has. With `atomicAdd` the compiler would at once wait for the result.
  u32 take() const { return atomicInc(&header->taken, ~0u); }

  // A warp starts to copy the tile whose number its first lane has. Past the list's end it gets one without queries.
  void fetch(RowTile& to, u32 number) const {
    const bool exists = number < header->listed;
    if (threadIdx.x % 32 > 0) return;
    const uint4* from = reinterpret_cast<const uint4*>(tiles + number);
    UNROLLED(i, sizeof(RowTile) / 16) cp_async(reinterpret_cast<uint4*>(&to) + i, from + i, exists);
  }
};

// The barriers of a `Queue`. They lie apart from its items, which may be aligned to 1 KB.
template <int SIZE> struct Barriers {
  MBarrier full[SIZE], empty[SIZE];

  void init(int producer_threads, int consumer_warps) { UNROLLED(i, SIZE) full[i].init(producer_threads), empty[i].init(consumer_warps); }
};

// A circular buffer that asynchronous copies fill. Each side counts the items that it has passed, as `position`.
template <class Item, int SIZE> class Queue {
  Item* items;
  Barriers<SIZE>& barriers;

 public:
  Queue(Item (&items)[SIZE], Barriers<SIZE>& barriers) : items(items), barriers(barriers) {}

  // Waits for room, and calls `copy(item)`, which starts this thread's copies.
  template <class Copy> void produce(u32 position, Copy copy) const {
    barriers.empty[position % SIZE].wait(position / SIZE - 1);
    copy(items[position % SIZE]);
    full(position).arrive_after_cp_async();
  }

  // The same for `write(item)`, which makes plain stores.
  template <class Write> void store(u32 position, Write write) const {
    barriers.empty[position % SIZE].wait(position / SIZE - 1);
    write(items[position % SIZE]);
    fence_proxy_async();
    full(position).arrive();
  }

  MBarrier& full(u32 position) const { return barriers.full[position % SIZE]; }
  Item& operator[](u32 position) const { return items[position % SIZE]; }
  Item& wait(u32 position) const { return full(position).wait(position / SIZE), items[position % SIZE]; }

  // One lane arrives for its warp, whose reads must all have ended.
  void release(u32 position) const {
    if (threadIdx.x % 32 == 0) barriers.empty[position % SIZE].arrive();
  }
};
