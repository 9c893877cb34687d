// The base of kernels that reduce along rows: several threads hold one row in registers, and reduce across it.
//
// A row has THREADS_PER_ROW threads (part of a warp, or whole warps) in each of CLUSTER blocks, and each thread holds
// VECS_PER_THREAD vectors, so the row is read once. A wider row is STREAMED: each pass reads it again, tile by tile,
// mostly from the L2. Which thread holds which column depends on the width alone, and so does the order of every sum.
//
// A block holds ROWS_PER_BLOCK rows, or one in a cluster. All threads of a warp must reach every reduction, so threads
// without a row take one of width 0. BLOCKS_PER_SM is the occupancy that the kernel leaves registers for.
//
// In a TRIMMED tiling only a thread's last vector can be out of bounds. If a row has WHOLE_WARPS, the others then need no
// predicates, and threads without a row must leave instead.
#pragma once
#include "tensors.cuh"

constexpr int THREADS = THREADS_PER_ROW * ROWS_PER_BLOCK;
constexpr int WARPS = (THREADS_PER_ROW + 31) / 32, WARPS_PER_ROW = CLUSTER * WARPS;  // in one block, and in the cluster
constexpr bool WHOLE_WARPS = THREADS_PER_ROW >= 32;

struct Sum {
  static constexpr float IDENTITY = -0.f;
  float operator()(float a, float b) const { return a + b; }
};

struct Max {
  static constexpr float IDENTITY = -3.402823466e38f;
  float operator()(float a, float b) const { return fmaxf(a, b); }
};

class RowThreads {
 public:
  static constexpr int SPAN = CLUSTER * THREADS_PER_ROW * VEC;  // columns between two vectors of a thread

 private:
  static constexpr int MAX_VALUES = 4;
  // Reductions alternate between two buffers, so that each needs only one barrier.
  using Partials = float[2][ROWS_PER_BLOCK][MAX_VALUES][WARPS_PER_ROW];

  const int rank = CLUSTER > 1 ? cluster_rank() : 0;
  i64 width = 0, first = 0;
  int remaining = 0;
  u32 reductions = 0;

  void move_to(i64 tile) {
    first = tile + index_in_row() * VEC;
    remaining = STREAMED ? max(min(width - first, i64(VECS_PER_THREAD * SPAN)), i64(0)) : int(width) - int(first);
  }

  template <int LANES, int K, class Op> static void across_lanes(float (&values)[K], Op op) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
      UNROLLED(k, K) values[k] = op(values[k], __shfl_xor_sync(~0u, values[k], distance));
    }
  }

  // Each row has its own barrier, so the block's other rows carry on and overlap with this one. The barrier's number
  // must be a constant: otherwise each block would reserve all 16, and only four blocks would fit an SM.
  static void sync_row() {
    UNROLLED(y, ROWS_PER_BLOCK) if (ROWS_PER_BLOCK == 1 || threadIdx.y == y) named_barrier_sync(1 + y, THREADS_PER_ROW);
  }

 public:
  RowThreads() {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) for (MBarrier& barrier : shared<MBarrier[2]>()) barrier.init(1);
      cluster_sync_relaxed();
    }
  }

  // The cluster's index in the grid. Without clusters, the block's.
  static i64 cluster_index() { return blockIdx.x / CLUSTER; }

  // The thread's index among those of its row.
  int index_in_row() const { return rank * THREADS_PER_ROW + threadIdx.x; }

  // Calls `body(u, column)` for each of this thread's vectors in the current tile.
  template <class Body> void each(Body body, int from = 0, int to = VECS_PER_THREAD) const {
    constexpr int ALWAYS_IN_BOUNDS = TRIMMED && WHOLE_WARPS ? VECS_PER_THREAD - 1 : 0;
    UNROLLED(u, VECS_PER_THREAD) {
      if (from <= u && u < to) body(u, Column{first + u * SPAN, u < ALWAYS_IN_BOUNDS || u * SPAN < remaining});
    }
  }

  // Sets the width of the rows to come, which `each` and `prefetch` need.
  void set_width(i64 row_width) { width = row_width, move_to(0); }

  // Starts a row. `load` must fill the thread's registers for the current tile, using `each`.
  template <class Load> void begin(i64 row_width, Load load) {
    set_width(row_width);
    if constexpr (!STREAMED) load();
  }

  // One pass over the whole row. The `steps` alternate, on 16 elements at a time. The compiler cannot move a load above
  // an earlier store, so a pass that does both should load in one step and store in the next.
  template <class Load, class... Steps> void pass(Load load, Steps... steps) {
    constexpr int GROUP = 16 / VEC;
    for (i64 tile = 0; tile < (STREAMED ? width : 1); tile += VECS_PER_THREAD * SPAN) {
      if constexpr (STREAMED) move_to(tile), load();
      UNROLLED(g, (VECS_PER_THREAD + GROUP - 1) / GROUP) (each(steps, g * GROUP, (g + 1) * GROUP), ...);
    }
  }

  // All-reduces each of `values` over the row's threads.
  template <int K, class Op = Sum> void reduce(float (&values)[K], Op op = {}) {
    within_warp(values, op);
    if constexpr (WARPS_PER_ROW > 1) {
      const auto& partials = exchange(values);
      UNROLLED(k, K) values[k] = across_warps(op, [&](int warp) { return partials[k][warp]; });
    }
  }

  // Stands in for `count` reductions, in threads that have no row but will meet the others at a `__syncthreads`. Results
  // do not need it, but racecheck misses that barrier if the warps have passed different numbers of barriers before it.
  static void skip_reductions(int count) {
    if constexpr (WARPS > 1 && ROWS_PER_BLOCK > 1) UNROLLED(i, count) sync_row();
  }

  // The three steps of `reduce`: shuffles within each warp, an exchange through shared memory, and a sum across warps.

  template <int K, class Op> static void within_warp(float (&values)[K], Op op) {
    across_lanes<(THREADS_PER_ROW < 32 ? THREADS_PER_ROW : 32)>(values, op);
  }

  // Returns the `values` of every warp of the row, as [k][warp].
  template <int K> const auto& exchange(const float (&values)[K]) {
    static_assert(K <= MAX_VALUES);
    auto& partials = shared<Partials>()[reductions % 2][threadIdx.y];
    const int lane = threadIdx.x % 32, mine = rank * WARPS + threadIdx.x / 32;
    if constexpr (CLUSTER > 1) {
      MBarrier& barrier = shared<MBarrier[2]>()[reductions % 2];
      if (threadIdx.x == 0) barrier.arrive_expect_tx(K * WARPS_PER_ROW * sizeof(float));
      if (lane < CLUSTER) UNROLLED(k, K) barrier.store_async(lane, &partials[k][mine], values[k]);
      barrier.wait(reductions / 2);
    } else {
      if (lane == 0) UNROLLED(k, K) partials[k][mine] = values[k];
      sync_row();
    }
    ++reductions;
    return partials;
  }

  template <class Op, class Term> static float across_warps(Op op, Term term) {
    float result[1] = {Op::IDENTITY};
    if constexpr (WARPS_PER_ROW <= 8) {  // broadcast reads are quicker than shuffles
      UNROLLED(warp, WARPS_PER_ROW) result[0] = op(result[0], term(warp));
    } else {
      UNROLLED(i, (WARPS_PER_ROW + 31) / 32) {
        if (const int warp = 32 * i + threadIdx.x % 32; warp < WARPS_PER_ROW) result[0] = op(result[0], term(warp));
      }
      across_lanes<32>(result, op);
    }
    return result[0];
  }

  // Prefetches a whole row into the L2, a 32-byte sector for each thread at a time.
  template <class S> void prefetch(const Row<S>& row) const {
    if constexpr (S::present) {
      constexpr int SECTOR = 32 / sizeof(typename S::type), STRIDE = CLUSTER * THREADS_PER_ROW * SECTOR;
      const int mine = index_in_row() * SECTOR;
      UNROLLED(u, (VECS_PER_THREAD * SPAN + STRIDE - 1) / STRIDE) {
        if (mine + u * STRIDE < int(width) && (S::vectorized || row.step == 1)) prefetch_to_l2(row.start + mine + u * STRIDE);
      }
    }
  }
};

// Sums down the columns of all the rows that a block visits, into one dense row whose OperandType is S.
template <class S> struct ColumnSums {
  typename S::type* row;
  float sums[VECS_PER_THREAD][VEC] = {};

  void add(int u, int i, float term, float factor = 1.f) { sums[u][i] = fmaf(term, factor, sums[u][i]); }

  // STREAMED rows have too many sums for registers, so those accumulate in `row`, which is then float32. These two
  // go before and after the calls of `add` for a vector.
  void reload(int u, Column column, bool is_first_row) {
    if constexpr (STREAMED) {
      const auto earlier = Row<S>{row}.load({column.index, column.in_bounds && !is_first_row});
      UNROLLED(i, VEC) sums[u][i] = earlier[i];
    }
  }
  void write_back(int u, Column column) const {
    if constexpr (STREAMED) Row<S>{row}.store(column, sums[u]);
  }

  // All threads of the block must call it.
  void store(i64 width) const {
    if constexpr (S::present && !STREAMED && ROWS_PER_BLOCK == 1) {
      UNROLLED(u, VECS_PER_THREAD) {
        const i64 at = u * RowThreads::SPAN + ((CLUSTER > 1 ? cluster_rank() : 0) * THREADS_PER_ROW + threadIdx.x) * VEC;
        Row<S>{row}.store({at, at < width}, sums[u]);
      }
    } else if constexpr (S::present && !STREAMED) {
      auto store_sum = [&](int column, float sum) { Row<S>{row}.store_one({column, column < int(width)}, sum); };
      sum_over_y<THREADS>(sums, store_sum, {THREADS_PER_ROW, ROWS_PER_BLOCK});
    }
  }
};
