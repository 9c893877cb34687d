// The backward of RMS norm and layer norm, in one pass over x and the gradient.
//
// With x̂ the normalised row and g = grad · weight: dx = (g - mean(g) - x̂ · mean(g · x̂)) · rstd, where RMS norm has
// no mean(g). The mean and rstd are recomputed, which costs no traffic. Blocks are persistent: each visits many rows
// and keeps the weight's and bias's gradients in registers, so that few partial sums are left for column_sums.cu.
//
// Constants: the operands X, GradSum, Grad, Weight, Dx, DResidual, WeightSums and BiasSums; and those of norms.cuh.

#include "norms.cuh"

struct Args {
  float* partials;  // for each block, the weight's sums and then the bias's
  Tensors<6> tensors;
  i64 splits;  // the blocks or clusters that share the rows
  float inverse_width, eps, weight_offset;
};

KERNEL(THREADS, BLOCKS_PER_SM) norm_backward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  const auto weight = tensors.row<Weight>(3);
  float* const partials = args.partials + RowThreads::cluster_index() * (WeightSums::present + BiasSums::present) * tensors.width;
  ColumnSums<WeightSums> weight_sums{reinterpret_cast<WeightSums::type*>(partials)};
  ColumnSums<BiasSums> bias_sums{reinterpret_cast<BiasSums::type*>(partials + WeightSums::present * tensors.width)};
  const i64 first_row = RowThreads::cluster_index() * ROWS_PER_BLOCK, stride = args.splits * ROWS_PER_BLOCK;
  RowThreads threads;
  pdl_wait();

  for (i64 top = first_row; top < tensors.rows; top += stride) {
    // Last rows first: the previous kernel touched them last, so they are the likeliest to be in the L2.
    const i64 row = tensors.rows - 1 - (top + threadIdx.y);
    if (WHOLE_WARPS && row < 0) break;
    const bool exists = WHOLE_WARPS || row >= 0;
    const Coord coord = tensors.coord(row);
    const auto grad = tensors.row<Grad>(2, coord);
    const auto grad_sum = tensors.row<GradSum>(1, coord);
    const auto x = tensors.row<X>(0, coord);

    VecOf<Grad> grads[VECS_PER_THREAD];
    VecOf<GradSum> grad_sums[VECS_PER_THREAD];
    VecOf<X> xs[VECS_PER_THREAD];
    VecOf<Weight> weights[VECS_PER_THREAD];
    auto load = [&] {
      threads.each([&](int u, Column at) { xs[u] = x.load(at), grads[u] = grad.load(at), grad_sums[u] = grad_sum.load(at); });
      threads.each([&](int u, Column at) { weights[u] = weight.load(at); });
    };
    auto scaled = [&](int u, int i) { return grads[u][i] * factor(weights[u][i], args.weight_offset); };
    const auto first_vec = x.load({0, exists && CENTERED && MEAN_FROM_FIRST_VEC});
    threads.begin(exists ? tensors.width : 0, load);
    // Memory would idle during the reduction and arithmetic. A prefetch keeps it busy, and takes no registers.
    if (!STREAMED && row >= stride) {
      const Coord next = tensors.coord(row - stride);
      threads.prefetch(tensors.row<X>(0, next));
      threads.prefetch(tensors.row<GradSum>(1, next));
      threads.prefetch(tensors.row<Grad>(2, next));
    }

    const float mean = estimate_mean(threads, load, xs, first_vec, args.inverse_width);
    float moments[CENTERED ? 4 : 2] = {};  // of d², g·d, d and g, where d is the deviation from the estimated mean
    threads.pass(load, [&](int u, Column at) {
      UNROLLED(i, VEC) {
        const float deviation = deviation_of(xs[u][i], mean, at);
        moments[0] = fmaf(deviation, deviation, moments[0]);
        moments[1] = fmaf(scaled(u, i), deviation, moments[1]);
        if constexpr (CENTERED) moments[2 * CENTERED] += deviation, moments[3 * CENTERED] += scaled(u, i);
      }
    });
    threads.reduce(moments);
    for (float& moment : moments) moment *= args.inverse_width;
    const float mean_error = CENTERED ? moments[2 * CENTERED] : 0.f, g_mean = CENTERED ? moments[3 * CENTERED] : 0.f;
    // Threads without a row take an eps of 1, or an eps of 0 would add NaN to the column sums.
    const Normalizer normalize(moments[0], mean_error, exists ? args.eps : 1.f);
    const float rstd = normalize.rstd, projection = fmaf(-mean_error, g_mean, moments[1]) * rstd;

    threads.pass(load, [&](int u, Column at) {
      float results[VEC];
      weight_sums.reload(u, at, top == first_row), bias_sums.reload(u, at, top == first_row);
      UNROLLED(i, VEC) {
        const float normed = normalize(deviation_of(xs[u][i], mean, at));
        results[i] = fmaf(fmaf(-normed, projection, scaled(u, i) - g_mean), rstd, grad_sums[u][i]);
        weight_sums.add(u, i, grads[u][i], normed), bias_sums.add(u, i, grads[u][i]);
      }
      weight_sums.write_back(u, at), bias_sums.write_back(u, at);
      tensors.row<Dx>(4, coord).store(at, results);
      tensors.row<DResidual>(5, coord).store(at, results);
    });
  }

  weight_sums.store(tensors.width);
  bias_sums.store(tensors.width);
}
