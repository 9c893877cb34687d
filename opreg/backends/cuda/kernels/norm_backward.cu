// The backward of both norms, in one pass over x and the gradient.
//
// With x̂ the normed row and g = grad · weight: dx = (g - mean(g) - x̂ · mean(g · x̂)) / deviation, where RMS norm has no
// mean(g). The row's statistics are worked out again, which costs no traffic. A team walks down many rows and keeps
// the weight's and bias's sums in registers, so that few partial sums are left for column_sums.cu.
//
// Constants: the slots X, GradSum, Grad, Weight, Dx and DResidual; WEIGHT_SUMS and BIAS_SUMS; RESIDENT, the blocks that
// a multiprocessor should have registers for; and those of norms.cuh.

#include "norms.cuh"

struct Args {
  float* partials;  // [parts, WEIGHT_SUMS + BIAS_SUMS, width]
  Tensors<6> tensors;
  i64 parts;
  float inverse_width, eps, weight_offset;
};

KERNEL(THREADS, RESIDENT) norm_backward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  const auto weight = tensors.row<Weight>(3);
  float* const weight_partials = args.partials + Team::part() * (WEIGHT_SUMS + BIAS_SUMS) * tensors.width;
  float* const bias_partials = weight_partials + WEIGHT_SUMS * tensors.width;
  float weight_sums[RUNS][N] = {}, bias_sums[RUNS][N] = {};
  const i64 first_row = Team::part() * ROWS, stride = args.parts * ROWS;
  Team team;
  await_inputs();

  for (i64 top = first_row; top < tensors.rows; top += stride) {
    // Last rows first: the kernel before this one touched them last, so they are the likeliest to be in the L2.
    const i64 row = tensors.rows - 1 - (top + threadIdx.y);
    const Place place = tensors.place(row);
    const auto grad = tensors.row<Grad>(2, place);
    const auto grad_sum = tensors.row<GradSum>(1, place);
    const auto x = tensors.row<X>(0, place);

    RunOf<Grad> grads[RUNS];
    RunOf<GradSum> grad_sums[RUNS];
    RunOf<X> xs[RUNS];
    RunOf<Weight> weights[RUNS];
    auto load = [&] {
      team.each([&](int u, i64 at) {
        xs[u] = x.load(at), grads[u] = grad.load(at), weights[u] = weight.load(at), grad_sums[u] = grad_sum.load(at);
      });
    };
    auto scaled = [&](int u, int i) { return grads[u][i] * factor(weights[u][i], args.weight_offset); };
    RunOf<X> first_run = {};
    if (row >= 0) first_run = x.load(0);
    team.begin(row >= 0 ? tensors.width : 0, load);
    // Memory would idle while the team reduces and computes. This keeps it busy, and takes no registers.
    if (!STREAMED && row >= stride) {
      const Place next = tensors.place(row - stride);
      team.prefetch(tensors.row<X>(0, next));
      team.prefetch(tensors.row<GradSum>(1, next));
      team.prefetch(tensors.row<Grad>(2, next));
    }

    const float mean = rough_mean(team, load, xs, first_run, args.inverse_width);
    float moments[CENTERED ? 4 : 2] = {};  // of d², g·d, d and g, where d is the deviation from the rough mean
    team.pass(load, [&](int u, i64) {
      UNROLLED(i, N) {
        const float deviation = xs[u][i] - mean;
        moments[0] = fmaf(deviation, deviation, moments[0]);
        moments[1] = fmaf(scaled(u, i), deviation, moments[1]);
        if constexpr (CENTERED) moments[2 * CENTERED] += deviation, moments[3 * CENTERED] += scaled(u, i);
      }
    });
    team.reduce(moments);
    for (float& moment : moments) moment *= args.inverse_width;
    const float slip = CENTERED ? moments[2 * CENTERED] : 0.f, g_mean = CENTERED ? moments[3 * CENTERED] : 0.f;
    const Normalizer normalize(moments[0], slip, args.eps);
    const float scale = normalize.scale, projection = fmaf(-slip, g_mean, moments[1]) * scale;

    team.pass(load, [&](int u, i64 at) {
      float results[N];
      UNROLLED(i, N) {
        const float normed = normalize(xs[u][i] - mean);
        results[i] = fmaf(fmaf(-normed, projection, scaled(u, i) - g_mean), scale, grad_sums[u][i]);
        if constexpr (STREAMED) {  // too many sums for registers: they live in the block's own row of partials
          const bool fresh = top == first_row;
          if (WEIGHT_SUMS) weight_partials[at + i] = fmaf(grads[u][i], normed, fresh ? 0.f : weight_partials[at + i]);
          if (BIAS_SUMS) bias_partials[at + i] = grads[u][i] + (fresh ? 0.f : bias_partials[at + i]);
        } else {
          weight_sums[u][i] = fmaf(grads[u][i], normed, weight_sums[u][i]);
          bias_sums[u][i] += grads[u][i];
        }
      }
      tensors.row<Dx>(4, place).store(at, results);
      tensors.row<DResidual>(5, place).store(at, results);
    });
  }

  if constexpr (WEIGHT_SUMS && !STREAMED) team.store_column_sums(weight_sums, weight_partials, tensors.width);
  if constexpr (BIAS_SUMS && !STREAMED) team.store_column_sums(bias_sums, bias_partials, tensors.width);
}
