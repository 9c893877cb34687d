// The gradient of a shared bias. A block keeps 128 x 128 of its sums in registers, and goes through the matrices that
// share it. Each of the four warpgroups has a quarter of the tile, and fetches one of q, the gradient, k and v.
//
// Constants: STEP, the columns taken at a time; SHARED_BYTES; those of attention.cuh.

#include "attention.cuh"

struct Args : Call {
  Divider key_strips, query_strips, blocks;
  i64 part_size;  // FIRST_RESULT holds this many float32 sums for each part
  float scale;
};

constexpr int STAGES = 3, AHEAD = 2;

struct Stage {
  Tile tiles[4][2];
  MaskTile masks[2];
  Normalizers normalizers[2];
};
static_assert(sizeof(Stage[STAGES]) <= SHARED_BYTES);

KERNEL(512, 1) attention_bias_gradient(const __grid_constant__ Args args) {
  Index group = blockIdx.x;
  const int left = args.key_strips.peel(group) * 128, top = args.query_strips.peel(group) * 128, part = args.blocks.peel(group);
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), lower = warpgroup / 2, right = warpgroup % 2;
  const int thread = threadIdx.x % 128, queries = args.queries, keys = args.keys, key_tiles = (keys + 63) / 64;
  const Index start = group * args.members + part, end = (group + 1) * args.members, stride = args.parts;
  Stage* stages = dynamic_shared<Stage[STAGES]>();

  const int operand = warpgroup == 0 ? Q : warpgroup == 1 ? GRAD : warpgroup == 2 ? K : V;
  const int first = lower ? left : top, tokens = (lower ? keys : queries) - first;
  const Index step = args.step(operand);
  const Copier<128, 128> copy;
  const T* origin = static_cast<const T*>(args.batches.data[operand]) + (first * step + copy.offset(step));
  RunOf<Mask> mask = {};  // on its way, for the stage that was filled last
  auto fill = [&](Stage& stage, Stage& previous, Index batch) {
    if (warpgroup == 2) previous.masks[thread / 64].set(thread % 64, thread < tokens && mask.nonzero(0));
    if (batch < end) {
      const Place place = args.batches.place(batch);
      copy(stage.tiles[warpgroup], origin + args.batches.offset(operand, place), step, tokens);
      if (warpgroup == 2) mask = args.mask(place).load({left + thread, thread < tokens});
      if (warpgroup == 0 && thread < sizeof(stage.normalizers) / 16) {
        const Normalizers* kept = args.normalizers + (i64(batch) * args.query_strips.size * 2 + top / 64);
        copy_async(reinterpret_cast<uint4*>(stage.normalizers) + thread, reinterpret_cast<const uint4*>(kept) + thread, true);
      }
    }
    commit_copies();
  };

  await_inputs();
  UNROLLED(i, AHEAD) fill(stages[i], stages[(i + STAGES - 1) % STAGES], start + i * stride);
  BiasRun bias[4];
  const i64 tile = (i64(group) * args.query_strips.size * 2 + top / 64 + lower) * key_tiles + left / 64 + right;
  UNROLLED(i, 4) bias[i] = load<8, true>(args.bias, tile * BIAS_TILE + i * 1024 + thread * 8, 1, left / 64 + right < key_tiles);
  float sums[32] = {};

  int now = 0, next = 1, last = 2;
  for (Index batch = start; batch < end; batch += stride) {
    await_copies<AHEAD - 1>();
    __syncthreads();
    fill(stages[last], stages[next], batch + AHEAD * stride);
    const Stage& stage = stages[now];
    const int done = now;
    now = next, next = last, last = done;

    Held q, grad;
    q.load(stage.tiles[0][lower]), grad.load(stage.tiles[1][lower]);
    const Normalizers& kept = stage.normalizers[lower];
    float peak[2], logarithm[2], delta[2];
    UNROLLED(h, 2) {
      const int row = first_row() + 8 * h;
      peak[h] = kept.peak[row], logarithm[h] = kept.logarithm[row], delta[h] = kept.delta[row];
    }
    UNROLLED(turn, 64 / STEP) {
      float scores[STEP / 2], products[STEP / 2];
      begin_products();
      q.times(stage.tiles[2][right], turn * STEP, scores);
      stage.masks[right].add_to(scores, turn * STEP);
      grad.times(stage.tiles[3][right], turn * STEP, products);
      commit_products();
      await_products();
      settled(scores), settled(products);
      UNROLLED(i, STEP / 2) {
        const int h = i / 2 % 2, at = turn * STEP / 2 + i;
        sums[at] = fmaf(probability(scores[i], args.scale, bias[at / 8][at % 8], peak[h], logarithm[h]), products[i] - delta[h], sums[at]);
      }
    }
  }

  float* partials = static_cast<float*>(args.batches.data[FIRST_RESULT]) + part * args.part_size + i64(group) * queries * keys;
  UNROLLED(i, 32) {
    const int query = top + 64 * lower + first_row() + i / 2 % 2 * 8, key = left + 64 * right + i / 4 * 8 + first_column() + i % 2;
    if (query < queries && key < keys) partials[i64(query) * keys + key] = sums[i];
  }
}
