// The pipeline that feeds the three passes of attention, and its producer.
//
// The work is divided into items: BLOCK_M rows of the bias, for some of the batches that share it. Persistent blocks
// take the items in turn. BY_QUERY says that rows are queries and columns are keys; for dk and dv it is the other way
// round. A block has CONSUMER_PAIRS pairs of consumer warpgroups, and each pair works on BATCHES_PER_PAIR batches at once.
// Each pair has a pipeline of STAGES stages in shared memory, which one producer warpgroup fills: first with the pass's
// ROW_OPERANDS, then with BLOCK_N columns at a time.
//
// Other constants: STAGED_BIAS, if the bias is not tiled; the operands Mask and KeyBias; those of attention.cuh.
#pragma once
#include "attention.cuh"

constexpr int BATCHES = CONSUMER_PAIRS * BATCHES_PER_PAIR, THREADS = 256 * CONSUMER_PAIRS + 128;
static_assert(!STAGED_BIAS || BATCHES == 1);

enum Operand { Q, K, V, MASK, KEY_BIAS, BIAS, OUT, ROW_STATS, REMAINDER, GRAD, FIRST_RESULT, SECOND_RESULT, D_BIAS, OPERANDS };

struct Args {
  const Bias* tiled_bias;
  float* bias_sums;
  QueryStats* query_stats;
  Tensors<OPERANDS> batches;  // an operand's step goes from token to token
  i64 queries, keys, mask_step, key_bias_step;
  i64 group_size;  // the batches that share a matrix of the bias
  i64 copy_size;   // of each split's own copy of `bias_sums`, or 0 if all add to one
  i64 items;
  // An item's number, from its fastest part on. Row tiles come first, so that they share their columns in the L2.
  FastDivmod row_tiles, interleaved_groups, items_per_group;
  float scale;

  int rows() const { return BY_QUERY ? queries : keys; }
  int columns() const { return BY_QUERY ? keys : queries; }
  int tiles() const { return ceil_div(columns(), BLOCK_N); }
  template <class U = T> U* matrix(int operand, const Coord& coord) const {
    return static_cast<U*>(batches.data[operand]) + batches.offset(operand, coord);
  }
  Index step(int operand) const { return batches.step(operand); }
};

// One key's entries of the mask and of the key bias.
struct Key {
  VecOf<Mask> mask;
  VecOf<KeyBias> bias;

  Key() = default;
  Key(const Args& args, const Coord& coord, Column key)
      : mask(Row<Mask>{args.matrix<Mask::type>(MASK, coord), args.mask_step}.load(key)),
        bias(Row<KeyBias>{args.matrix<KeyBias::type>(KEY_BIAS, coord), args.key_bias_step}.load(key)) {}

  float term() const { return mask.nonzero(0) ? bias[0] : -infinity(); }
};

// One batch's part of a stage.
struct Slot {
  Tile tiles[2];  // k and v, or q and the gradient; or one operand's rows, a tile for each warpgroup of the pair
  union {
    KeyTerms keys;
    QueryStats query_stats;
  };
};

template <bool WITH_BIAS> struct StageOf { Slot slots[BATCHES_PER_PAIR]; };
template <> struct StageOf<true> : StageOf<false> {
  StagedBias<BY_QUERY ? BLOCK_M : BLOCK_N, BY_QUERY ? BLOCK_N : BLOCK_M> bias;
};
using Stage = StageOf<STAGED_BIAS>;

// A circular buffer of stages. Producer and consumers each count the stages that they have passed, as `position`.
struct Pipeline {
  Stage stages[STAGES];
  MBarrier full[STAGES], empty[STAGES];

  void init(int stage) { full[stage].init(2 * 128 / CONSUMER_PAIRS), empty[stage].init(256); }
  Stage& producer_acquire(u32 position) {
    empty[position % STAGES].wait(position / STAGES - 1);
    return stages[position % STAGES];
  }
  void producer_commit(u32 position) { full[position % STAGES].arrive_after_cp_async(), full[position % STAGES].arrive(); }
  const Stage& consumer_wait(u32 position) {
    full[position % STAGES].wait(position / STAGES);
    return stages[position % STAGES];
  }
  // Each thread arrives for itself, or BY_WARP one lane for all.
  template <bool BY_WARP = false> void consumer_release(u32 position) {
    if (BY_WARP) __syncwarp();
    if (!BY_WARP || threadIdx.x % 32 == 0) empty[position % STAGES].arrive(BY_WARP ? 32 : 1);
  }
};

// One consumer pair's part of an item: BATCHES_PER_PAIR batches from `batch` on, but none from `end` on.
struct Work {
  int top;
  Index index_in_group, group, batch, end;

  Work(const Args& args, Index item, int pair) {
    top = args.row_tiles.divmod(item) * BLOCK_M;
    const Index inner = args.interleaved_groups.divmod(item);
    index_in_group = args.items_per_group.divmod(item), group = item * Index(args.interleaved_groups.divisor) + inner;
    end = (group + 1) * Index(args.group_size);
    batch = group * Index(args.group_size) + index_in_group * BATCHES + pair * BATCHES_PER_PAIR;
  }
};

template <class Body> void for_each_work(const Args& args, int pair, Body body) {
  for (Index item = blockIdx.x; item < Index(args.items); item += gridDim.x) {
    const Work work(args, item, pair);
    if (CONSUMER_PAIRS == 1 || work.batch < work.end) body(work);
  }
}

template <class AnyStage> void stage_bias(AnyStage& stage, const Args& args, const Coord& coord, int top, int left) {
  if constexpr (STAGED_BIAS) {
    const int query = BY_QUERY ? top : left, key = BY_QUERY ? left : top;
    const Bias* start = args.matrix<Bias>(BIAS, coord) + (query * args.step(BIAS) + key);
    stage.bias.load_async(start, args.step(BIAS), args.queries - query, args.keys - key);
  }
}

// The producer warpgroup's loop. Its warps are divided among the batches, and each copies its own tokens of a tile.
template <class Pass> void produce(const Args& args, Pipeline* pipelines, int warp) {
  constexpr int WARPS = 4 / BATCHES, TOKENS = 64 / WARPS, KEYS_EACH = (TOKENS + 31) / 32;
  constexpr Operand COLUMN_OPERANDS[] = {BY_QUERY ? K : Q, BY_QUERY ? V : GRAD};
  const int lane = threadIdx.x % 32, first = warp % WARPS * TOKENS, m = warp / WARPS % BATCHES_PER_PAIR;
  const int pair = warp / WARPS / BATCHES_PER_PAIR;
  Pipeline& pipeline = pipelines[pair];
  u32 position = 0;
  for_each_work(args, pair, [&](const Work& work) {
    const bool exists = BATCHES_PER_PAIR == 1 || work.batch + m < work.end;
    const Index batch = work.batch + (exists ? m : 0);
    const Coord coord = args.batches.coord(batch);
#pragma unroll 1
    for (int i = 0; i < Pass::ROW_OPERANDS; ++i) {
      const Index step = args.step(Pass::row_operand(i));
      const T* rows = args.matrix(Pass::row_operand(i), coord) + work.top * step;
      const int count = exists ? args.rows() - work.top : 0;
      Slot& slot = pipeline.producer_acquire(position).slots[m];
      UNROLLED(j, 2) slot.tiles[j].load_async<TOKENS>(rows + 64 * j * step, step, first, count - 64 * j);
      pipeline.producer_commit(position++);
    }
    const T* next_tiles[] = {args.matrix(COLUMN_OPERANDS[0], coord), args.matrix(COLUMN_OPERANDS[1], coord)};
    for (int left = 0; left < args.columns(); left += BLOCK_N) {
      const int columns = exists ? args.columns() - left : 0;
      Key keys[KEYS_EACH];
      if (BY_QUERY) UNROLLED(i, KEYS_EACH) {
        const int key = first + 32 * i + lane;
        keys[i] = Key(args, coord, {left + key, key < columns});
      }
      Stage& stage = pipeline.producer_acquire(position);
      Slot& slot = stage.slots[m];
      UNROLLED(j, 2) {
        slot.tiles[j].load_async<TOKENS>(next_tiles[j], args.step(COLUMN_OPERANDS[j]), first, columns);
        next_tiles[j] += BLOCK_N * args.step(COLUMN_OPERANDS[j]);
      }
      stage_bias(stage, args, coord, work.top, left);
      if constexpr (BY_QUERY) {
        UNROLLED(i, KEYS_EACH) {
          const int key = first + 32 * i + lane;
          if (lane < TOKENS) slot.keys.set(key, key < columns ? keys[i].term() : -infinity());
        }
      } else {
        const QueryStats& from = args.query_stats[i64(batch) * ((args.tiles() + 1) / 2 * 2) + left / BLOCK_N];
        for (int chunk = first / TOKENS * 32 + lane; chunk < sizeof(from) / 16; chunk += 32 * WARPS) {
          cp_async(reinterpret_cast<uint4*>(&slot.query_stats) + chunk, reinterpret_cast<const uint4*>(&from) + chunk, true);
        }
      }
      pipeline.producer_commit(position++);
    }
  });
  cp_async_wait_all();
}
