// RMS norm and layer norm, perhaps of x + residual.
//
// Constants: the slots X, Residual, Weight, Bias, Y and Total; CENTERED, for layer norm; RESIDENT, the blocks
// that a multiprocessor should have registers for; and those of team.cuh.

#include "team.cuh"

struct Args {
  Tensors<6> tensors;
  float inverse_width, eps, weight_offset;
};

// What is normed: x itself, or its sum with the residual, rounded to the residual's type.
inline RunOf<X> add(const RunOf<X>& x, Run<Absent, N>) { return x; }

template <class T> Run<T, N> add(const RunOf<X>& x, const Run<T, N>& residual) {
  float sums[N];
  UNROLLED(i, N) sums[i] = x[i] + residual[i];
  return rounded<T>(sums);
}

KERNEL(THREADS, RESIDENT) norm_forward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  const i64 row = Team::part() * ROWS + threadIdx.y;
  const Place place = tensors.place(row);
  const auto x = tensors.row<X>(0, place);
  const auto residual = tensors.row<Residual>(1, place);
  const auto weight = tensors.row<Weight>(2);
  const auto bias = tensors.row<Bias>(3);
  const auto y = tensors.row<Y>(4, place);
  const auto total = tensors.row<Total>(5, place);
  Team team;

  decltype(add(RunOf<X>{}, RunOf<Residual>{})) values[RUNS];
  auto load = [&] {
    RunOf<X> xs[RUNS];
    RunOf<Residual> residuals[RUNS];
    team.each([&](int u, i64 at) { xs[u] = x.load(at), residuals[u] = residual.load(at); });
    team.each([&](int u, i64) { values[u] = add(xs[u], residuals[u]); });
  };
  // With few runs there are registers to fetch these beside the row, and a lone row waits for memory only once.
  constexpr bool EARLY = !STREAMED && RUNS <= 2;
  RunOf<Weight> weights[RUNS];
  RunOf<Bias> biases[RUNS];
  auto load_parameters = [&](int u, i64 at) { weights[u] = weight.load(at), biases[u] = bias.load(at); };

  await_inputs();
  team.begin(row < tensors.rows ? tensors.width : 0, [&] {
    if constexpr (EARLY) team.each(load_parameters);
    load();
  });

  float mean[1] = {};
  if constexpr (CENTERED) {
    team.pass(load, [&](int u, i64) { UNROLLED(i, N) mean[0] += values[u][i]; });
    team.reduce(mean);
    mean[0] *= args.inverse_width;
  }
  // The deviations' own mean is what rounding took from the mean. It matters where the spread is small beside it.
  float moments[1 + CENTERED] = {};
  team.pass(load, [&](int u, i64) {
    UNROLLED(i, N) {
      const float deviation = values[u][i] - mean[0];
      moments[0] = fmaf(deviation, deviation, moments[0]);
      if constexpr (CENTERED) moments[CENTERED] += deviation;
    }
  });
  team.reduce(moments);
  const float slip = CENTERED ? moments[CENTERED] * args.inverse_width : 0.f;
  const float scale = rsqrtf(fabsf(fmaf(-slip, slip, moments[0] * args.inverse_width)) + args.eps);

  // Nothing is written before this pass, so x and the residual may be overwritten even if they are streamed.
  team.pass(load, [&](int u, i64 at) {
    if constexpr (!EARLY) load_parameters(u, at);
    float results[N];
    UNROLLED(i, N) {
      const float normed = (values[u][i] - mean[0] - slip) * scale;
      results[i] = fmaf(normed, Weight::present ? weights[u][i] + args.weight_offset : 1.f, biases[u][i]);
    }
    y.store(at, results);
    total.store(at, values[u]);
  });
}
