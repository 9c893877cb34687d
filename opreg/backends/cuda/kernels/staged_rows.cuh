// The base of kernels that stage a wide row in shared memory, a slice in each block of a cluster.
//
// Shared memory holds twice the elements that registers would as floats, so an SM has several blocks, and some load
// while others compute. It also lets a row be read in two ways. Global memory is accessed in the result's aligned
// vectors, at any width. Sums go by column, so their order does not depend on where the row starts.
//
// Constants: T, the type of all operands; LINE_BYTES, of a cache line; and those of row_threads.cuh and segments.cuh.
// A slice has at most VECS_PER_THREAD vectors for each thread.
#pragma once
#include "row_threads.cuh"
#include "segments.cuh"

// This block's slice of COUNT inputs and of a result.
template <int COUNT> class StagedSlice {
  // The body starts at a cache line, so that no two warps share one. A line before it is room for the edge.
  using SliceSegments = Segments<int, LINE_BYTES>;
  static_assert(SliceSegments::MAX_EDGE <= THREADS);
  static constexpr int PADDING = LINE_BYTES / sizeof(uint4);
  using Buffers = uint4[COUNT][PADDING + VECS_PER_THREAD * THREADS];
  using Result = Row<OperandType<T, true>>;

  const int first;
  const Result result;
  const SliceSegments segments;

  static uint4* body(int k) { return dynamic_shared<Buffers>()[k] + PADDING; }
  T* columns(int k) const { return reinterpret_cast<T*>(body(k)) - segments.head; }

  template <int N> static Vec<T, N> read(const void* from) {
    if constexpr (N == VEC) {
      const uint4 words = *static_cast<const uint4*>(from);
      return {words.x, words.y, words.z, words.w};
    } else {
      return {sizeof(T) == 2 ? *static_cast<const u16*>(from) : *static_cast<const u32*>(from)};
    }
  }

 public:
  // A thread reads READS groups of READ_WIDTH columns of a tile. A ragged row's columns are not aligned for vectors.
  static constexpr int READ_WIDTH = RAGGED ? 1 : VEC, READS = 16 / READ_WIDTH;

  StagedSlice(Result row, int width, int slice_width)
      : first(blockIdx.x % CLUSTER * slice_width),
        result{row.start + first, 1},
        segments(result.start, max(min(width - first, slice_width), 0)) {}

  // Starts to copy input k. It is `vectorized` if its vectors start at the same columns as the result's.
  template <class S> void copy_body(int k, Row<S> row) const {
    const int mine = threadIdx.x * VEC;
    row.start += (first + segments.head + mine) * (S::vectorized ? 1 : row.step);
    UNROLLED(u, VECS_PER_THREAD) {
      uint4* const to = body(k) + threadIdx.x + u * THREADS;
      const Column at = {u * THREADS * VEC, u * THREADS * VEC < segments.body - mine};
      if constexpr (S::vectorized) {
        if (at.in_bounds) cp_async(to, row.start + at.index, true);
      } else {
        const auto [words] = row.load(at);
        if (at.in_bounds) *to = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  // Stages one row for each input. All threads of the block must call `wait` before they read any.
  template <class... S> void stage(const Row<S>&... rows) const {
    const Column edge = segments.edge(threadIdx.x);
    const bool has_edge = RAGGED && edge.in_bounds;
    const T elements[] = {has_edge ? rows.start[(first + edge.index) * rows.step] : T{}...};
    int k = 0;
    (copy_body(k++, rows), ...);
    if (has_edge) UNROLLED(k, COUNT) columns(k)[edge.index] = elements[k];
  }

  static void wait() {
    cp_async_wait_all();
    __syncthreads();
  }

  // Calls `add(vecs, in_bounds)` for each tile. `vecs[u][k]` is this thread's read u of input k, or else zeros.
  template <class Add> void each_tile(Add add) const {
    constexpr int TILE = READS * READ_WIDTH * THREADS;
    const int width = segments.width;
    const int remaining = width - threadIdx.x * READ_WIDTH;
    auto visit = [&](int tile, bool is_whole) {
      Vec<T, READ_WIDTH> vecs[READS][COUNT];
      bool in_bounds[READS];
      UNROLLED(u, READS) {
        in_bounds[u] = is_whole || u * THREADS * READ_WIDTH < remaining - tile;
        UNROLLED(k, COUNT) {
          const T* const from = columns(k) + threadIdx.x * READ_WIDTH + tile + u * THREADS * READ_WIDTH;
          vecs[u][k] = in_bounds[u] ? read<READ_WIDTH>(from) : Vec<T, READ_WIDTH>{};
        }
      }
      add(vecs, in_bounds);
    };
    int tile = 0;
#pragma unroll 1
    for (; tile + TILE <= width; tile += TILE) visit(tile, true);
    if (tile < width) visit(tile, false);
  }

  // Stores `formula(inputs)` at each column of the result, where `inputs` has a float for each input.
  template <class Formula> void store(Formula formula) const {
    auto apply = [&](auto& results, int mine, int offset) {
      constexpr int N = sizeof(results) / sizeof(float);
      Vec<T, N> vecs[COUNT];
      UNROLLED(k, COUNT) vecs[k] = read<N>(columns(k) + mine + offset);
      UNROLLED(i, N) {
        float inputs[COUNT];
        UNROLLED(k, COUNT) inputs[k] = vecs[k][i];
        results[i] = formula(inputs);
      }
      ::store<true>(result.start + mine, offset, 1, rounded<T>(results));
    };
    float vec[VEC], element[1];
    const int mine = threadIdx.x * VEC;
    UNROLLED(u, VECS_PER_THREAD) {
      if (u * THREADS * VEC >= segments.body - mine) break;
      apply(vec, segments.head + mine, u * THREADS * VEC);
    }
    if (const Column edge = segments.edge(threadIdx.x); RAGGED && edge.in_bounds) apply(element, edge.index, 0);
  }
};
