// One split's part of the sums over the positions that ops/triangle_steps.py describes: G, HEIGHT x WIDTH, and then t.
//
// A block takes ROWS channels of d. Neighbouring blocks share their tiles of z in the L2, and the splits take tiles in
// turn, to read neighbouring memory.
//
// Constants: HEIGHT, WIDTH and ROWS; D_START and Z_START, the first channels; those of triangle_panels.cuh.

#include "triangle_panels.cuh"

constexpr int GROUPS = ceil_div(HEIGHT, ROWS), D_PANELS = panels(ROWS), Z_PANELS = panels(WIDTH);

struct Args {
  const T *d, *z;
  float* partials;
  i64 positions;
};

struct Slot { Panel d[D_PANELS], z[Z_PANELS]; };

KERNEL(128) triangle_position_sums(const __grid_constant__ Args args) {
  const int top = blockIdx.x % GROUPS * ROWS, split = blockIdx.x / GROUPS;
  auto load = [&](Slot& slot, u32 index, int) {
    const PlaneTile tile(args.positions, index);
    UNROLLED(p, D_PANELS) slot.d[p].load_async(tile.planes(args.d, D_START + top, HEIGHT - top, p));
    UNROLLED(p, Z_PANELS) slot.z[p].load_async(tile.planes(args.z, Z_START, WIDTH, p));
  };
  float products[D_PANELS][32 * Z_PANELS] = {}, totals[D_PANELS][4] = {};
  pdl_wait();
  auto stream = make_stream<1>(dynamic_shared<Slot[SLOTS]>(), split, gridDim.x / GROUPS, load);
  for (; stream.tile < args.positions / BLOCK_M; stream.next_tile()) {
    Slot& slot = stream.take<true>(0);
    Fragment d[D_PANELS];
    UNROLLED(p, D_PANELS) d[p] = slot.d[p].read<false>();
    constexpr u32 ONES = 0x3f803f80;
    UNROLLED(p, D_PANELS) UNROLLED(k, 4) mma_sync(T{}, totals[p], slice<4>(d[p].words, 4 * k), ONES, ONES);
    wgmma_fence();
    UNROLLED(p, D_PANELS) UNROLLED(k, 4) {
      wgmma<false>(T{}, products[p], d[p].words + 4 * k, slot.z[0].descriptor<false>(0, 2 * k), true);
    }
    wgmma_commit();
    wgmma_wait();
  }

  float* partial = args.partials + i64(split) * HEIGHT * (WIDTH + 1);
  UNROLLED(p, D_PANELS) {
    fence_operand(products[p]);
    UNROLLED(h, 2) {
      const int row = top + 64 * p + first_row() + 8 * h;
      if (row >= HEIGHT) continue;
      UNROLLED(j, WIDTH / 8) {
        store<true>(partial, row * WIDTH + 8 * j + first_column(), 1, rounded<float>(slice<2>(products[p], 4 * j + 2 * h)));
      }
      if (first_column() == 0) partial[HEIGHT * WIDTH + row] = totals[p][2 * h];
    }
  }
}
