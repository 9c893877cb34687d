// The gradient of a shared bias. A block keeps 128 x 128 of its sums in registers, and goes through the matrices that
// share it. Each of the four warpgroups has a quarter of the tile. Four more warps copy q, the gradient, k and v.
//
// Constants: STAGES; STEP, the columns taken at a time; SHARED_BYTES; those of attention.cuh.

#include "attention.cuh"

struct Args : Call {
  Divider key_strips, query_strips, blocks;
  i64 part_size;  // FIRST_RESULT holds this many float32 sums for each part
  float scale;
};

struct Stage {
  Tile tiles[4][2];
  MaskTile masks[2];
  Normalizers normalizers[2];
};
using Stages = Ring<Stage, STAGES>;
static_assert(sizeof(Stages) <= SHARED_BYTES);

struct Share {
  int left, top, part;
  Index group, start, end;

  Share(const Args& args) {
    group = blockIdx.x;
    left = args.key_strips.peel(group) * 128, top = args.query_strips.peel(group) * 128, part = args.blocks.peel(group);
    start = group * args.members + part, end = (group + 1) * args.members;
  }
};

// Warps 0 and 1 also bring half of the normalizers each, and warps 2 and 3 half of the mask.
inline void copy(const Args& args, Stages::Cursor cursor, int warp) {
  const Share share(args);
  const int operand = warp == 0 ? Q : warp == 1 ? GRAD : warp == 2 ? K : V, side = warp % 2;
  const bool of_keys = warp >= 2;
  const int first = of_keys ? share.left : share.top, tokens = (of_keys ? args.keys : args.queries) - first;
  const Index step = args.step(operand);
  for (Index batch = share.start; batch < share.end; batch += args.parts) {
    const Place place = args.batches.place(batch);
    const MaskTile::Loaded mask(args.mask(place), first + 64 * side, of_keys ? tokens - 64 * side : 0);
    Stage& stage = cursor.when_empty();
    UNROLLED(i, 2) stage.tiles[warp][i].fetch(args.matrix(operand, place) + (first + 64 * i) * step, step, tokens - 64 * i);
    if (!of_keys) fetch(stage.normalizers[side], args.normalizers[i64(batch) * args.query_strips.size * 2 + first / 64 + side]);
    cursor.filled().arrive_after_copies();
    if (of_keys) stage.masks[side].set(mask), cursor.filled().arrive();
    cursor.advance();
  }
  finish_copies();
}

inline void compute(const Args& args, Stages::Cursor cursor, int lower, int right) {
  const Share share(args);
  const int queries = args.queries, keys = args.keys, key_tiles = (keys + 63) / 64;
  // A quarter that lies past the last key is all masked, so any bias will do for it.
  const i64 tile = (i64(share.group) * args.query_strips.size * 2 + share.top / 64 + lower) * key_tiles;
  const T* bias_tile = args.bias + ((tile + min(share.left / 64 + right, key_tiles - 1)) * BIAS_TILE + threadIdx.x % 128 * 8);
  const Ones ones;
  float sums[32] = {};

  for (Index batch = share.start; batch < share.end; batch += args.parts) {
    const Stage& stage = cursor.when_full();
    Held q, grad;
    q.load(stage.tiles[0][lower]), grad.load(stage.tiles[1][lower]);
    const Normalizers& kept = stage.normalizers[lower];
    float peak[2], logarithm[2], delta[2];
    UNROLLED(h, 2) {
      const int row = first_row() + 8 * h;
      peak[h] = kept.peak[row], logarithm[h] = kept.logarithm[row], delta[h] = kept.delta[row];
    }
    UNROLLED(turn, 64 / STEP) {
      BiasRun bias[STEP / 16];
      float scores[STEP / 2], products[STEP / 2];
      load_bias(bias, bias_tile, turn * STEP);
      if (turn > 0) settled(sums);  // or the compiler would overlap two turns, and run out of registers
      begin_products();
      q.times(stage.tiles[2][right], turn * STEP, scores);
      stage.masks[right].add_to(scores, ones, turn * STEP);
      grad.times(stage.tiles[3][right], turn * STEP, products);
      commit_products();
      await_products();
      settled(scores), settled(products);
      if (turn == 64 / STEP - 1) cursor.release(cursor.advance());
      UNROLLED(i, STEP / 2) {
        const int h = i / 2 % 2;
        float& sum = sums[turn * STEP / 2 + i];
        sum = fmaf(probability(scores[i], args.scale, bias[i / 8][i % 8], peak[h], logarithm[h]), products[i] - delta[h], sum);
      }
    }
  }

  float* partials = static_cast<float*>(args.batches.data[FIRST_RESULT]);
  partials += share.part * args.part_size + i64(share.group) * queries * keys;
  UNROLLED(i, 32) {
    const int query = share.top + 64 * lower + first_row() + i / 2 % 2 * 8;
    const int key = share.left + 64 * right + i / 4 * 8 + first_column() + i % 2;
    if (query < queries && key < keys) partials[i64(query) * keys + key] = sums[i];
  }
}

KERNEL(640, 1) attention_bias_gradient(const __grid_constant__ Args args) {
  Stages& ring = dynamic_shared<Stages>();
  ring.open(threadIdx.x, 6 * 32, 16);
  __syncthreads();
  await_inputs();
  const int warp = warp_number();
  if (warp < 16) {
    claim_registers<COMPUTING_REGISTERS>();
    compute(args, {ring}, warp / 8, warp / 4 % 2);
  } else {
    release_registers<COPYING_REGISTERS>();
    copy(args, {ring}, warp % 4);
  }
}
