// Softmax of x · scale + biases, under a mask and a causal limit. Masks and biases are read where they lie.
//
// Constants: the slots X, Mask, Bias0, Bias1 and Y; CAUSAL; RESIDENT, the blocks that a multiprocessor should have
// registers for; and those of team.cuh.

#include "team.cuh"

struct Args {
  Tensors<6> tensors;  // the offset of the last is the query's number
  i64 first_limit;     // the number of keys that query 0 sees
  float scale;
};

KERNEL(THREADS, RESIDENT) softmax_forward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  const i64 row = Team::part() * ROWS + threadIdx.y;
  const Place place = tensors.place(row);
  const auto x = tensors.row<X>(0, place);
  const auto mask = tensors.row<Mask>(1, place);
  const auto bias0 = tensors.row<Bias0>(2, place);
  const auto bias1 = tensors.row<Bias1>(3, place);
  const auto y = tensors.row<Y>(4, place);
  const i64 limit = args.first_limit + tensors.offset(5, place);
  const float minus_infinity = __uint_as_float(0xff800000u);
  Team team;

  float scores[RUNS][N];
  auto load = [&] {
    struct { RunOf<X> x; RunOf<Mask> mask; RunOf<Bias0> bias0; RunOf<Bias1> bias1; } in[RUNS];
    team.each([&](int u, Column at) {
      at.live &= !CAUSAL || at.at < limit;
      in[u] = {x.load(at), mask.load(at), bias0.load(at), bias1.load(at)};
    });
    team.each([&](int u, Column at) {
      const int seen = CAUSAL ? max(min(limit - at.at, i64(N)), i64(0)) : N;
      UNROLLED(i, N) {
        const bool kept = at.live && i < seen && in[u].mask.nonzero(i);
        scores[u][i] = kept ? in[u].x[i] * args.scale + in[u].bias0[i] + in[u].bias1[i] : minus_infinity;
      }
    });
  };
  await_inputs();
  team.begin(row < tensors.rows ? tensors.width : 0, load);

  // The peak stays finite, so a row with nothing left has terms of 0 and not NaN.
  float peak[1] = {Max::NEUTRAL}, total[1] = {};
  team.pass(load, [&](int u, Column) { UNROLLED(i, N) peak[0] = fmaxf(peak[0], scores[u][i]); });
  team.reduce(peak, Max{});
  // Subtract before scaling: a bias may be the lowest float.
  auto term = [&](float score) { return fast_exp2((score - peak[0]) * 1.4426950408889634f); };
  team.pass(load, [&](int u, Column) { UNROLLED(i, N) total[0] += scores[u][i] = term(scores[u][i]); });
  team.reduce(total);

  const float inverse = total[0] == 0.f ? 0.f : fast_reciprocal(total[0]);
  team.pass(load, [&](int u, Column at) {
    float results[N];
    UNROLLED(i, N) results[i] = (STREAMED ? term(scores[u][i]) : scores[u][i]) * inverse;
    y.store(at, results);
  });
}
