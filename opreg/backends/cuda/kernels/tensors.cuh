// Operands as rows and columns (see forms/rows.py), and sums down the columns.
// Constants: RANK, the number of dimensions that the rows have; N, the elements in a run.
#pragma once

// One row of one operand. If the operand is absent, loads and stores do nothing.
template <class S> struct Row {
  using T = typename S::type;
  T* start;
  i64 step;

  Run<T, N> load(i64 at) const {
    if constexpr (S::present) return ::load<N, S::packed>(start, at, step);
    else return {};
  }
  template <class U> void store(i64 at, const Run<U, N>& run) const {
    if constexpr (S::present) ::store<S::packed>(start, at, step, run);
  }
  void store(i64 at, const float (&values)[N]) const {
    if constexpr (S::present) store(at, rounded<T>(values));
  }
};

template <class S> using RunOf = Run<typename S::type, N>;

struct Place { i64 index[RANK]; };

template <int COUNT> struct Tensors {
  void* data[COUNT];
  i64 rows, width;
  Divider sizes[RANK];
  struct { i64 first, strides[RANK], step; } walks[COUNT];

  Place place(i64 row) const {
    Place place;
    UNROLLED(d, RANK - 1) place.index[RANK - 1 - d] = sizes[RANK - 1 - d].peel(row);
    place.index[0] = row;
    return place;
  }

  template <class S> Row<S> row(int i, const Place& place = {}) const {
    i64 offset = walks[i].first;
    UNROLLED(d, RANK) offset += place.index[d] * walks[i].strides[d];
    return {static_cast<typename S::type*>(data[i]) + offset, walks[i].step};
  }
};

// Adds `values` over threadIdx.y, always in the same order, and gives each sum to `sink(column, sum)`. Thread x holds
// the columns x * N .. x * N + N. All threads of the block must call it.
template <int THREADS, class Sink> void sum_down_block(const float (&values)[N], Sink sink) {
  if (blockDim.y == 1) {
    UNROLLED(i, N) sink(threadIdx.x * N + i, values[i]);
    return;
  }
  float* terms = shared<float[THREADS * N]>();
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, columns = blockDim.x * N;
  UNROLLED(i, N) terms[thread * N + i] = values[i];
  __syncthreads();
  for (int column = thread; column < columns; column += blockDim.x * blockDim.y) {
    float sum = 0.f;
    for (int y = 0; y < blockDim.y; ++y) sum += terms[y * columns + column];
    sink(column, sum);
  }
  __syncthreads();
}
