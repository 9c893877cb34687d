// Strided operands as rows and columns (see core/rows.py), and a block's sums down the columns.
// Constants: RANK, the number of dimensions that index the rows; VEC, the vector width in elements; Index, a type that
// holds any row's number and any element's offset. An int takes a third of the instructions of an i64.
#pragma once

// Where a vector starts in its row. One that is out of bounds reads as zeros and is not stored, so that the arithmetic
// in between needs no branches.
struct Column {
  i64 index;
  bool in_bounds;
};

// One row of an operand whose OperandType is S. If the operand is absent, loads and stores do nothing.
template <class S> struct Row {
  using T = typename S::type;
  T* start;
  i64 step;

  template <int N = VEC> Vec<T, N> load(Column column) const {
    if constexpr (S::present) return ::load<N, S::vectorized>(start, column.index, step, column.in_bounds);
    else return {};
  }
  Vec<T, 1> load_one(Column column) const { return load<1>(column); }
  template <class U, int N> void store(Column column, const Vec<U, N>& vec) const {
    if constexpr (S::present) ::store<S::vectorized>(start, column.index, step, vec, column.in_bounds);
  }
  template <int N> void store(Column column, const float (&values)[N]) const {
    if constexpr (S::present) store(column, rounded<T>(values));
  }
  void store_one(Column column, float value) const { store<1>(column, {value}); }
};

template <class... S> void pdl_wait_rows(const Row<S>&... rows) { pdl_wait((S::present ? rows.start : nullptr)...); }

template <class S> using VecOf = Vec<typename S::type, VEC>;

struct Coord { Index index[RANK]; };  // a row's index in each dimension

template <int COUNT> struct Tensors {
  void* data[COUNT];
  i64 rows, width;
  FastDivmod sizes[RANK];
  i64 layouts[COUNT][RANK + 2];  // the first element's offset, a stride for each of `sizes`, the step along a row

  Coord coord(Index row) const {
    Coord coord;
    UNROLLED(d, RANK - 1) coord.index[RANK - 1 - d] = sizes[RANK - 1 - d].divmod(row);
    coord.index[0] = row;
    return coord;
  }

  // A row that does not exist has a meaningless offset, which may wrap around.
  Index offset(int i, const Coord& coord) const {
    u64 sum = layouts[i][0];
    UNROLLED(d, RANK) sum += u64(coord.index[d]) * layouts[i][1 + d];
    return sum;
  }

  i64 step(int i) const { return layouts[i][RANK + 1]; }

  template <class S> Row<S> row(int i, const Coord& coord = {}) const {
    return {static_cast<typename S::type*>(data[i]) + offset(i, coord), step(i)};
  }
};

template <int COUNT> struct alignas(16) Terms { float all[COUNT]; };  // aligned for 16-byte stores

// Adds `values` over threadIdx.y in a fixed order, and passes each sum to `sink(column, sum)`. Vector u of thread x
// starts at column (u * block.x + x) * VEC. All threads of the block must call it. If the `block`'s shape is a constant,
// the loops unroll and their reads overlap.
template <int THREADS, int COUNT, class Sink> void sum_over_y(const float (&values)[COUNT][VEC], Sink sink, dim3 block = blockDim) {
  if (block.y == 1) {
    UNROLLED(u, COUNT) UNROLLED(i, VEC) sink((u * block.x + threadIdx.x) * VEC + i, values[u][i]);
    return;
  }
  float* terms = shared<Terms<THREADS * COUNT * VEC>>().all;
  const int columns = COUNT * block.x * VEC, threads = block.x * block.y;
  UNROLLED(u, COUNT) UNROLLED(i, VEC) terms[((threadIdx.y * COUNT + u) * block.x + threadIdx.x) * VEC + i] = values[u][i];
  __syncthreads();
  UNROLLED(k, ceil_div(columns, threads)) {
    const int column = k * threads + threadIdx.y * block.x + threadIdx.x;
    if (columns % threads != 0 && column >= columns) break;
    float sum = 0.f;
    UNROLLED(y, block.y) sum += terms[y * columns + column];
    sink(column, sum);
  }
  __syncthreads();
}
