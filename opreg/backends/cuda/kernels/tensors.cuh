// Operands as rows and columns (see forms/rows.py), and sums down the columns.
// Constants: RANK, the number of dimensions that the rows have; N, the elements in a run; Index, a type that
// holds any row's number and any element's offset. An int takes a third of the instructions of an i64.
#pragma once

// Where a run starts, and whether it is inside the row. One that is not reads as zeros and is not stored, so that the
// arithmetic in between needs no branches.
struct Column {
  i64 at;
  bool live;
};

// One row of one operand. If the operand is absent, loads and stores do nothing.
template <class S> struct Row {
  using T = typename S::type;
  T* start;
  i64 step;

  Run<T, N> load(Column column) const {
    if constexpr (S::present) return ::load<N, S::packed>(start, column.at, step, column.live);
    else return {};
  }
  Run<T, 1> load_one(Column column) const { return ::load<1, S::packed>(start, column.at, step, column.live); }
  template <class U> void store(Column column, const Run<U, N>& run) const {
    if constexpr (S::present) ::store<S::packed>(start, column.at, step, run, column.live);
  }
  void store(Column column, const float (&values)[N]) const {
    if constexpr (S::present) store(column, rounded<T>(values));
  }
};

template <class... S> void await_rows(const Row<S>&... rows) { await_inputs((S::present ? rows.start : nullptr)...); }

template <class S> using RunOf = Run<typename S::type, N>;

struct Place { Index index[RANK]; };

template <int COUNT> struct Tensors {
  void* data[COUNT];
  i64 rows, width;
  Divider sizes[RANK];
  struct { i64 first, strides[RANK], step; } walks[COUNT];

  Place place(Index row) const {
    Place place;
    UNROLLED(d, RANK - 1) place.index[RANK - 1 - d] = sizes[RANK - 1 - d].peel(row);
    place.index[0] = row;
    return place;
  }

  // A row that does not exist has a meaningless offset, which may wrap around.
  Index offset(int i, const Place& place) const {
    u64 sum = walks[i].first;
    UNROLLED(d, RANK) sum += u64(place.index[d]) * walks[i].strides[d];
    return sum;
  }

  template <class S> Row<S> row(int i, const Place& place = {}) const {
    return {static_cast<typename S::type*>(data[i]) + offset(i, place), walks[i].step};
  }
};

template <int COUNT> struct alignas(16) Terms { float all[COUNT]; };  // aligned, so that a thread stores four at once

// Adds `values` over threadIdx.y, always in the same order, and gives each sum to `sink(column, sum)`. Run u of thread x
// starts at column (u * blockDim.x + x) * N. All threads of the block must call it.
template <int THREADS, int COUNT, class Sink> void sum_down_block(const float (&values)[COUNT][N], Sink sink) {
  if (blockDim.y == 1) {
    UNROLLED(u, COUNT) UNROLLED(i, N) sink((u * blockDim.x + threadIdx.x) * N + i, values[u][i]);
    return;
  }
  float* terms = shared<Terms<THREADS * COUNT * N>>().all;
  const int columns = COUNT * blockDim.x * N;
  UNROLLED(u, COUNT) UNROLLED(i, N) terms[((threadIdx.y * COUNT + u) * blockDim.x + threadIdx.x) * N + i] = values[u][i];
  __syncthreads();
  for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < columns; column += blockDim.x * blockDim.y) {
    float sum = 0.f;
    for (int y = 0; y < blockDim.y; ++y) sum += terms[y * columns + column];
    sink(column, sum);
  }
  __syncthreads();
}
