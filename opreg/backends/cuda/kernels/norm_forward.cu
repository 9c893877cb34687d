// RMS norm and layer norm, of x or of x + residual.
//
// Constants: the operands X, Residual, Weight, Bias, Y and NewResidual; PREFETCH, to load the weight and bias together
// with the row, which costs registers but saves a lone row a second wait for memory; PREFETCH_ROWS, to bring a
// later block's row into the L2; and those of norms.cuh.

#include "norms.cuh"

struct Args {
  Tensors<6> tensors;
  i64 prefetch_distance;  // in rows
  float inverse_width, eps, weight_offset;
};

// The norm's input: x itself, or its sum with the residual, rounded to the residual's type.
inline VecOf<X> add(const VecOf<X>& x, Vec<Absent, VEC>) { return x; }

template <class T> Vec<T, VEC> add(const VecOf<X>& x, const Vec<T, VEC>& residual) {
  float sums[VEC];
  UNROLLED(i, VEC) sums[i] = x[i] + residual[i];
  return rounded<T>(sums);
}

KERNEL(THREADS, BLOCKS_PER_SM) norm_forward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  const i64 row = RowThreads::cluster_index() * ROWS_PER_BLOCK + threadIdx.y;
  const Coord coord = tensors.coord(row);
  const auto x = tensors.row<X>(0, coord);
  const auto residual = tensors.row<Residual>(1, coord);
  const auto weight = tensors.row<Weight>(2);
  const auto bias = tensors.row<Bias>(3);
  const auto y = tensors.row<Y>(4, coord);
  const auto new_residual = tensors.row<NewResidual>(5, coord);
  RowThreads threads;

  decltype(add(VecOf<X>{}, VecOf<Residual>{})) values[VECS_PER_THREAD];
  auto load = [&] {
    VecOf<X> xs[VECS_PER_THREAD];
    VecOf<Residual> residuals[VECS_PER_THREAD];
    threads.each([&](int u, Column at) { xs[u] = x.load(at), residuals[u] = residual.load(at); });
    threads.each([&](int u, Column) { values[u] = add(xs[u], residuals[u]); });
  };
  VecOf<Weight> weights[VECS_PER_THREAD];
  VecOf<Bias> biases[VECS_PER_THREAD];
  auto load_parameters = [&](int u, Column at) { weights[u] = weight.load(at), biases[u] = bias.load(at); };

  pdl_wait_rows(x, residual, weight, bias, y, new_residual);
  if (WHOLE_WARPS && row >= tensors.rows) return;
  const bool in_bounds = WHOLE_WARPS || row < tensors.rows;
  const Column start = {0, in_bounds && CENTERED && MEAN_FROM_FIRST_VEC};
  const auto first_x = x.load(start);
  const auto first_residual = residual.load(start);
  threads.begin(in_bounds ? tensors.width : 0, [&] {
    if constexpr (PREFETCH) threads.each(load_parameters);
    load();
  });
  // Registers hold too few rows to keep fast memory busy while some are reduced. A prefetch takes no registers.
  if (const i64 later = row + args.prefetch_distance; PREFETCH_ROWS && later < tensors.rows) {
    threads.prefetch(tensors.row<X>(0, tensors.coord(later)));
    threads.prefetch(tensors.row<Residual>(1, tensors.coord(later)));
  }

  const float mean = estimate_mean(threads, load, values, add(first_x, first_residual), args.inverse_width);
  float moments[1 + CENTERED] = {};  // of d² and d, where d is the deviation from the estimated mean
  threads.pass(load, [&](int u, Column at) {
    UNROLLED(i, VEC) {
      const float deviation = deviation_of(values[u][i], mean, at);
      moments[0] = fmaf(deviation, deviation, moments[0]);
      if constexpr (CENTERED) moments[CENTERED] += deviation;
    }
  });
  threads.reduce(moments);
  const Normalizer normed(moments[0] * args.inverse_width, CENTERED ? moments[CENTERED] * args.inverse_width : 0.f, args.eps);

  // Nothing is written before this pass, so x and the residual may be overwritten even if they are streamed.
  auto load_unless_prefetched = [&](int u, Column at) {
    if constexpr (!PREFETCH) load_parameters(u, at);
  };
  threads.pass(load, load_unless_prefetched, [&](int u, Column at) {
    float results[VEC];
    UNROLLED(i, VEC) results[i] =
        fmaf(normed(deviation_of(values[u][i], mean, at)), factor(weights[u][i], args.weight_offset), biases[u][i]);
    y.store(at, results);
    new_residual.store(at, values[u]);
  });
}
