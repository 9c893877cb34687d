// How the triangle update's kernels move their data. They are bound by memory, so every access is of whole cache lines.
//
// A *position* is a place in the padded planes, counted through the whole batch, and a *tile* is BLOCK_M of them. A
// warpgroup takes a tile at a time, in *panels* of 64 channels. In memory a panel is part either of rows such as x's,
// where the channels are contiguous, or of planes, where the positions are. Channels that do not exist read as zeros.
//
// Constants: SLOTS.
#pragma once
#include "accumulator.cuh"
#include "swizzled_tile.cuh"

using T = bfloat16;
constexpr int BLOCK_M = 64;
constexpr int panels(int channels) { return ceil_div(channels, 64); }

// A panel in registers, in an accumulator's layout. Every four words are wgmma's A operand for 16 of its columns.
using Fragment = Vec<T, 32>;

inline void warpgroup_sync() { named_barrier_sync(1 + threadIdx.x / 128, 128); }

// A panel has 64 lines of 128 bytes. A warp copies 16 of them, and a thread the same 16 bytes of every fourth one.
inline u32 own_line() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 8; }
inline u32 own_column() { return threadIdx.x % 8 * 8; }

// A thread's four chunks of a panel in global memory. Those of the lines below `end` exist.
struct Lines {
  const T* start;
  i64 step;
  int end;
};

// Where a thread finds a tile in any planes.
struct PlaneTile {
  i64 positions, offset;
  bool exists;

  PlaneTile(i64 positions, u32 tile) : positions(positions), exists(tile < u32(positions / BLOCK_M)) {
    offset = own_line() * positions + (tile * BLOCK_M + own_column());
    asm("" : "+l"(offset));  // or the compiler would keep a sum for each panel in registers, from tile to tile
  }

  // A panel of the `channels` planes from `first` on.
  Lines planes(const T* all, int first, int channels, int panel) const {
    return {all + (first + 64 * panel) * positions + offset, positions, exists ? min(channels - 64 * panel, 64) : 0};
  }
};

// A panel in shared memory, with the 128-byte swizzle.
struct Panel : SwizzledTile<64, 128> {
  void load_async(const Lines& lines) {
    for_chunks(lines, [](uint4* chunk, const T* address, bool exists) { cp_async(chunk, address, exists); });
  }
  void store(const Lines& lines) {
    for_chunks(lines, [](uint4* chunk, const T* address, bool exists) {
      const uint4 words = *chunk;
      store_if<16>(exists, const_cast<T*>(address), &words.x);
    });
  }

  // The fragment's rows are the panel's lines, or if TRANSPOSED its columns are.
  template <bool TRANSPOSED> Fragment read() {
    Fragment fragment;
    UNROLLED(k, 4) ldmatrix<TRANSPOSED>(slice<4>(fragment.words, 4 * k), matrix_row<TRANSPOSED>(k));
    return fragment;
  }
  template <bool TRANSPOSED> void write(const Fragment& fragment) {
    UNROLLED(k, 4) stmatrix<TRANSPOSED>(matrix_row<TRANSPOSED>(k), fragment.words + 4 * k);
  }

 private:
  // The chunk that is `lines` below this one, with the bits `flipped` in its number. Derived from one address like this,
  // a thread's others take no registers.
  uint4* from(u32 line, u32 chunk, int lines, int flipped) {
    const u32 address = opaque(shared_address(this) + opaque(128 * line + 16 * (chunk ^ line % 8)));
    return static_cast<uint4*>(__cvta_shared_to_generic(address ^ 16 * flipped)) + 8 * lines;
  }

  template <class Copy> void for_chunks(const Lines& lines, Copy copy) {
    UNROLLED(i, 4) {
      uint4* chunk = from(own_line(), threadIdx.x % 8, 4 * i, i % 2 * 4);
      copy(chunk, lines.start + 4 * i * lines.step, int(own_line()) + 4 * i < lines.end);
    }
  }

  template <bool TRANSPOSED> uint4* matrix_row(int k) {
    const u32 warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
    return TRANSPOSED ? from(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2, 16 * k, 0)
                      : from(16 * warp + lane % 16, lane / 16, 0, 2 * k);
  }
};

// A warpgroup's inputs, which it loads SLOTS - 1 items before it needs them. Its tiles are `step` apart, and each has
// ITEMS items. `load(slot, tile, item)` starts the copies for one of them.
template <int ITEMS, class Slot, class Load> class Stream {
  Slot* slots;
  Load load;
  u32 step, current = SLOTS - 1;

  void request(u32 slot, int item) { load(slots[slot], tile + item / ITEMS * step, item % ITEMS), cp_async_commit(); }

 public:
  u32 tile;

  Stream(Slot* slots, u32 first, u32 step, Load load) : slots(slots), load(load), step(step), tile(first) {
    UNROLLED(item, SLOTS - 1) request(item, item);
  }
  ~Stream() { cp_async_wait_all(); }

  void next_tile() { tile += step; }

  // Waits for an item. Each must be taken, in order, and its slot is the warpgroup's until the next is.
  template <bool FOR_WGMMA = false> Slot& take(int item) {
    cp_async_wait<SLOTS - 2>();
    if (FOR_WGMMA) fence_proxy_async();
    warpgroup_sync();
    request(current, item + SLOTS - 1);
    current = current == SLOTS - 1 ? 0 : current + 1;
    return slots[current];
  }

  // Stores a fragment by way of the slot that was taken last, which must be a Panel.
  template <bool TRANSPOSED> void put(const Fragment& fragment, const Lines& lines) {
    warpgroup_sync();
    slots[current].template write<TRANSPOSED>(fragment);
    warpgroup_sync();
    slots[current].store(lines);
  }
};

template <int ITEMS, class Slot, class Load> Stream<ITEMS, Slot, Load> make_stream(Slot* slots, u32 first, u32 step, Load load) {
  return {slots, first, step, load};
}
