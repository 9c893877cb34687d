// The backward of RMS norm and layer norm, in one pass over x and the gradient.
//
// With x̂ the normalised row and g = grad · weight: dx = (g - mean(g) - x̂ · mean(g · x̂)) · rstd, where RMS norm has
// no mean(g). The mean and rstd are recomputed, which costs no traffic. Blocks are persistent: each visits many rows
// and keeps the weight's and bias's gradients in registers, so that few partial sums are left for column_sums.cu.
//
// Constants: the operands X, GradSum, Grad, Weight, Dx, DResidual, WeightSums and BiasSums; DOUBLE_BUFFERED, to load
// each row into registers while the one before is worked on; and those of norms.cuh.

#include "norms.cuh"

struct Args {
  float* partials;  // for each block, the weight's sums and then the bias's
  Tensors<6> tensors;
  i64 splits;  // the blocks or clusters that share the rows
  float inverse_width, eps, weight_offset;
};

// A thread's part of one row of x and of the gradients.
struct Inputs {
  VecOf<X> xs[VECS_PER_THREAD], first_vec;
  VecOf<Grad> grads[VECS_PER_THREAD];
  VecOf<GradSum> grad_sums[VECS_PER_THREAD];

  // A negative row reads as zeros.
  void load(const Tensors<6>& tensors, const RowThreads& threads, i64 row) {
    const Coord coord = tensors.coord(row);
    const auto x = tensors.row<X>(0, coord);
    const auto grad_sum = tensors.row<GradSum>(1, coord);
    const auto grad = tensors.row<Grad>(2, coord);
    first_vec = x.load({0, row >= 0 && CENTERED && MEAN_FROM_FIRST_VEC});
    threads.each([&](int u, Column at) {
      at.in_bounds &= row >= 0;
      xs[u] = x.load(at), grads[u] = grad.load(at), grad_sums[u] = grad_sum.load(at);
    });
  }
};

constexpr int PREFETCH_DISTANCE = STREAMED ? 0 : 1 + DOUBLE_BUFFERED;  // in iterations

KERNEL(THREADS, BLOCKS_PER_SM) norm_backward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  const auto weight = tensors.row<Weight>(3);
  float* const partials = args.partials + RowThreads::cluster_index() * (WeightSums::present + BiasSums::present) * tensors.width;
  ColumnSums<WeightSums> weight_sums{reinterpret_cast<WeightSums::type*>(partials)};
  ColumnSums<BiasSums> bias_sums{reinterpret_cast<BiasSums::type*>(partials + WeightSums::present * tensors.width)};
  const i64 first_row = RowThreads::cluster_index() * ROWS_PER_BLOCK, stride = args.splits * ROWS_PER_BLOCK;
  // Last rows first: the previous kernel touched them last, so they are the likeliest to be in the L2.
  auto row_at = [&](i64 top) { return tensors.rows - 1 - (top + threadIdx.y); };
  RowThreads threads;
  threads.set_width(tensors.width);
  // x dates from the forward, so it can be on its way while the previous kernel ends.
  UNROLLED(i, PREFETCH_DISTANCE) {
    if (const i64 row = row_at(first_row + i * stride); row >= 0) threads.prefetch(tensors.row<X>(0, tensors.coord(row)));
  }
  pdl_wait();

  Inputs next;
  if constexpr (DOUBLE_BUFFERED) next.load(tensors, threads, row_at(first_row));
  for (i64 top = first_row; top < tensors.rows; top += stride) {
    const i64 row = row_at(top);
    if (WHOLE_WARPS && row < 0) {
      threads.skip_reductions(1 + (CENTERED && !MEAN_FROM_FIRST_VEC));
      break;
    }
    const bool exists = WHOLE_WARPS || row >= 0;
    const Coord coord = tensors.coord(row);

    Inputs inputs;
    VecOf<Weight> weights[VECS_PER_THREAD];
    auto load = [&] {
      if constexpr (DOUBLE_BUFFERED) inputs = next;
      else inputs.load(tensors, threads, row);
      threads.each([&](int u, Column at) { weights[u] = weight.load(at); });
    };
    auto scaled = [&](int u, int i) { return inputs.grads[u][i] * factor(weights[u][i], args.weight_offset); };
    threads.begin(exists ? tensors.width : 0, load);
    // Memory would idle during the reduction and arithmetic. A prefetch keeps it busy, and takes no registers.
    if (const i64 later = row - PREFETCH_DISTANCE * stride; !STREAMED && later >= 0) {
      const Coord at = tensors.coord(later);
      threads.prefetch(tensors.row<X>(0, at));
      threads.prefetch(tensors.row<GradSum>(1, at));
      threads.prefetch(tensors.row<Grad>(2, at));
    }
    if constexpr (DOUBLE_BUFFERED) next.load(tensors, threads, row - stride);

    const float mean = estimate_mean(threads, load, inputs.xs, inputs.first_vec, args.inverse_width);
    float moments[CENTERED ? 4 : 2] = {};  // of d², g·d, d and g, where d is the deviation from the estimated mean
    threads.pass(load, [&](int u, Column at) {
      UNROLLED(i, VEC) {
        const float deviation = deviation_of(inputs.xs[u][i], mean, at);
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
        const float normed = normalize(deviation_of(inputs.xs[u][i], mean, at));
        results[i] = fmaf(fmaf(-normed, projection, scaled(u, i) - g_mean), rstd, inputs.grad_sums[u][i]);
        weight_sums.add(u, i, inputs.grads[u][i], normed), bias_sums.add(u, i, inputs.grads[u][i]);
      }
      weight_sums.write_back(u, at), bias_sums.write_back(u, at);
      tensors.row<Dx>(4, coord).store(at, results);
      tensors.row<DResidual>(5, coord).store(at, results);
    });
  }

  weight_sums.store(tensors.width);
  bias_sums.store(tensors.width);
}
