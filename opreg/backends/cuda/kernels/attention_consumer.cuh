// The consumers' side of attention_pipeline.cuh: the loop over a pass's tiles, and the body of its kernel.
//
// Constants: STEP, the columns whose scores a warpgroup has in registers at once; SHARED_BYTES; those of
// attention_pipeline.cuh.
#pragma once
#include "attention_pipeline.cuh"

constexpr int SCORES = STEP / 2;  // of a step, in each thread

// One consumer warpgroup's 64 rows of one batch.
struct BatchRows {
  const Args& args;
  Index batch;
  Coord coord;
  int top, count;  // `count` rows from `top` on exist

  bool has(int h) const { return first_row() + 8 * h < count; }
  int row(int h) const { return top + first_row() + 8 * h; }
  float* row_stat(int stat, int h) const {
    return args.matrix<float>(ROW_STATS, coord) + (stat * args.step(ROW_STATS) + row(h));
  }
  // Stores through shared memory: straight from the registers, each store would fill only half a sector.
  void store(Operand operand, const Fragment& rows, Tile& scratch) const {
    constexpr int TOKENS_PER_ACCESS = 32 / Tile::CHUNKS;
    const int first = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / Tile::CHUNKS, chunk = threadIdx.x % Tile::CHUNKS;
    T* start = args.matrix(operand, coord) + ((top + first) * args.step(operand) + chunk * 8);
    __syncwarp();
    rows.store(scratch);
    __syncwarp();
    UNROLLED(i, 16 / TOKENS_PER_ACCESS) {
      const uint4 words = scratch.chunks[Tile::swizzled(first + i * TOKENS_PER_ACCESS, chunk)];
      const bool inside = first + i * TOKENS_PER_ACCESS < count && Tile::in_head(chunk);
      store_if<16>(inside, start + i * TOKENS_PER_ACCESS * args.step(operand), &words.x);
    }
  }
};

// One step of one batch: its columns are those of `slot` from `first` on, and of the whole row from `left` on.
struct Step {
  const Slot& slot;
  int m, first, left;
};

// One consumer warpgroup's part of an item.
struct Consumer {
  const Args& args;
  const Work& work;
  Pipeline& pipeline;
  u32 position;  // of the item's first stage
  int half;      // which warpgroup of its pair this is

  int top() const { return work.top + 64 * half; }
  BatchRows batch_rows(int m) const {
    const Index batch = work.batch + m;
    return {args, batch, args.batches.coord(batch), top(), m == 0 || batch < work.end ? args.rows() - top() : 0};
  }
  // Waits for the pass's `row_operand(i)`, and calls `use(m, rows)` for each batch.
  template <class Use> void take_rows(int i, Use use) const {
    const Stage& stage = pipeline.consumer_wait(position + i);
    UNROLLED(m, BATCHES_PER_PAIR) use(m, Fragment(stage.slots[m].tiles[half]));
    pipeline.consumer_release(position + i);
  }
  // The thread's elements of a workspace that is tiled as the bias is.
  template <class U> Tiled<U> in(U* tiles) const {
    return {tiles, (i64(work.group) * args.row_tiles.divisor * 2 + top() / 64) * args.tiles(), int(threadIdx.x % 128)};
  }

  template <class AnyStage> auto read_bias(const AnyStage& stage, int first, const Tiled<const Bias>& tiled) const {
    if constexpr (STAGED_BIAS) {
      float values[SCORES];
      UNROLLED(i, SCORES) {
        const int row = 64 * half + first_row() + i / 2 % 2 * 8, column = first + first_column() + i / 4 * 8 + i % 2;
        values[i] = BY_QUERY ? stage.bias(row, column) : stage.bias(column, row);
      }
      return rounded<float>(values);
    } else {
      return tiled.load<SCORES>();
    }
  }

  // The loop over the columns. For each step of each batch, `pass.multiply` starts the wgmmas for its `Products`, and
  // `pass.finish` turns those into weights and starts the wgmmas that add them up. These may still run during the next
  // step, so each stage is released that late.
  template <class Pass> void mainloop(Pass& pass) const {
    // Several batches leave the SM too few warps to hide the bias's loads, so those start a step ahead.
    constexpr bool INTERLEAVED = BATCHES_PER_PAIR > 1;
    constexpr bool RELEASE_BY_WARP = D > 32;  // 6% quicker for such heads, and 2% slower for the others
    Tiled<const Bias> tiled = in(args.tiled_bias);
    u32 next = position + Pass::ROW_OPERANDS;
    Vec<Bias, SCORES> next_bias;
    if (INTERLEAVED) next_bias = tiled.load<SCORES>();
    for (int left = 0; left < args.columns(); left += BLOCK_N, ++next) {
      const Stage& stage = pipeline.consumer_wait(next);
#pragma unroll(INTERLEAVED ? 1 : BLOCK_N / STEP)  // unrolled, several batches would spill
      for (int first = 0; first < BLOCK_N; first += STEP) {
        auto take_step = [&](int m, const auto& bias) {
          const Step step{stage.slots[m], m, first, left + first};
          typename Pass::Products products;
          pass.multiply(step, products);
          wgmma_commit(), wgmma_wait();
          if (m == 0 && first == 0 && left > 0) pipeline.consumer_release<RELEASE_BY_WARP>(next - 1);
          pass.finish(step, products, bias);
        };
        if constexpr (INTERLEAVED) {
          float bias[SCORES];
          UNROLLED(i, SCORES) bias[i] = next_bias[i];
          fence_operand(bias);  // or each batch would widen it again
          tiled.advance(STEP);
          next_bias = tiled.load<SCORES>(first + STEP < BLOCK_N || left + BLOCK_N < args.columns());
          UNROLLED(m, BATCHES_PER_PAIR) take_step(m, bias);
        } else {
          const auto bias = read_bias(stage, first, tiled);
          tiled.advance(STEP);
          take_step(0, bias);
        }
      }
    }
    wgmma_wait();
    pipeline.consumer_release<RELEASE_BY_WARP>(next - 1);
  }
};

// The same place in shared memory, as one uniform register to which the compiler adds only constant offsets.
template <class U> U& uniform(U& place) {
  return *static_cast<U*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(&place), 0)));
}

// The kernel's body. Each consumer warpgroup runs a new Pass on each item, with its own Scratch in shared memory.
template <class Pass> void warp_specialized(const Args& args) {
  struct Memory {
    Pipeline pipelines[CONSUMER_PAIRS];
    typename Pass::Scratch scratch[2 * CONSUMER_PAIRS];
  };
  static_assert(sizeof(Memory) <= SHARED_BYTES);
  Memory& memory = dynamic_shared<Memory>();
  if (threadIdx.x < CONSUMER_PAIRS * STAGES) memory.pipelines[threadIdx.x / STAGES].init(threadIdx.x % STAGES);
  __syncthreads();
  pdl_wait();
  // The shuffle tells the compiler that `warp` is uniform, so it keeps what follows in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 8 * CONSUMER_PAIRS) {
    setmaxnreg_inc<CONSUMER_PAIRS == 2 ? 112 : 232>();
    u32 position = 0;
    Pipeline& pipeline = uniform(memory.pipelines[warp / 8]);
    auto& scratch = uniform(memory.scratch[warp / 4]);
    for_each_work(args, warp / 8, [&](const Work& work) {
      const Consumer consumer{args, work, pipeline, position, warp / 4 % 2};
      Pass{consumer, scratch}.run();
      position += Pass::ROW_OPERANDS + args.tiles();
    });
  } else {
    setmaxnreg_dec<CONSUMER_PAIRS == 2 ? 32 : 40>();
    produce<Pass>(args, memory.pipelines, warp % 4);
  }
}
