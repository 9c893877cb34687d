// A tile of heads in shared memory, and the copies that fill it.
#pragma once

// ROWS rows of at least BYTES, in panels that are 128 bytes wide. That is wgmma's 128-byte swizzle, and it also spreads
// the eight rows of an ldmatrix over all banks. EVICT_FIRST is for rows that no other block will read.
template <int ROWS, int BYTES, bool EVICT_FIRST = false> struct alignas(1024) SwizzledTile {
  static constexpr int PANELS = (BYTES + 127) / 128;
  uint4 chunks[PANELS][ROWS][8];

  uint4& at(u32 row, u32 chunk) { return chunks[chunk / 8][row][chunk % 8 ^ row % 8]; }

  // One warp starts to copy COUNT rows to those from `first` on, a multiple of 8. Lane i has the address for row
  // `first + i`, or null. A row gets COPIED bytes, and the rest of the tile gets zeros.
  template <int COUNT, int COPIED> void gather_async(int first, const void* address) {
    static_assert(COUNT <= 32);
    UNROLLED(i, COUNT / 4) {
      const u64 from = __shfl_sync(~0u, u64(address), 4 * i + lane_row());
      copy_four<COPIED>(first, i, reinterpret_cast<const void*>(from), from != 0);
    }
  }

  // wgmma's matrix descriptor from `row`, a multiple of 8, and `chunk` on. In units of 16 bytes it has the address, the
  // stride from 8 rows to the next, and for a TRANSPOSED operand, which may span panels, the stride between those.
  template <bool TRANSPOSED> u64 descriptor(int row, int chunk) const {
    constexpr u64 SWIZZLE_128 = 1, ROW_STRIDE = 64, PANEL_STRIDE = TRANSPOSED ? ROWS * 8 : 1;
    const u32 low = shared_address(this) / 16 + (u32(PANEL_STRIDE << 16) + (chunk / 8 * ROWS + row) * 8 + chunk % 8);
    return SWIZZLE_128 << 62 | ROW_STRIDE << 32 | low;
  }

 private:
  static u32 lane_row() { return threadIdx.x % 32 / 8; }

  // Copies the i-th four rows from `first` on. Eight lanes take a row, so that each access asks for whole cache lines.
  template <int COPIED> void copy_four(int first, int i, const void* row, bool exists) {
    const u32 chunk = threadIdx.x % 8;
    uint4* to = &at(i % 2 * 4 + lane_row(), chunk) + (first + i / 2 * 8) * 8;  // the swizzle repeats every 8 rows
    const uint4* from = static_cast<const uint4*>(row) + chunk;
    constexpr auto copy = EVICT_FIRST ? cp_async_evict_first : cp_async;
    UNROLLED(p, PANELS) copy(to + p * ROWS * 8, from + 8 * p, exists && 16 * (8 * p + chunk) < COPIED);
  }
};
