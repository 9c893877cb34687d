// Chooses each token's experts and weighs them. Its lanes hold the token's keys in registers, which are those of the
// fallback, and take the best that remains `top_k` times.
//
// Constants: those of routing.cuh; the operand Bias; GROUPS, each of which has LANES adjacent lanes; and PER_LANE, the
// experts that a lane holds.

#include "routing.cuh"
#include "vectors.cuh"

constexpr int INELIGIBLE = -0x7f800000;  // -inf, as `ordered` gives it. Every expert's key is finite

struct Args {
  Logits logits;
  Vector<Bias> bias;
  float* weights;
  i64* experts;
  i64 group_size, top_groups, top_k;
  float scale;
};

// NaN as the largest finite number, and infinities as the nearest.
inline float clamped(float x) { return fmaxf(fminf(x, FLOAT_MAX), -FLOAT_MAX); }

// CUDA's float64 `exp` and `/` branch on extreme values, so a lane's experts would wait for one another. These two are
// straight-line code, and as accurate.

// exp(x) for x <= 0. Below -200 it stays at a value that rounds to 0 in float32.
inline double exp_of_negative(double x) {
  constexpr double ROUNDER = 0x1.8p52;  // a sum with it has its nearest integer in the low word
  constexpr double LN2 = 0.6931471805599453, LN2_REMAINDER = 2.3190468138462996e-17;
  constexpr int DEGREE = 13;
  x = x < -200. ? -200. : x;
  const double shifted = fma(x, 1 / LN2, ROUNDER), power = shifted - ROUNDER;
  const double rest = fma(power, -LN2_REMAINDER, fma(power, -LN2, x));
  double coefficients[DEGREE + 1] = {1.}, series = 0.;
  UNROLLED(n, DEGREE) coefficients[n + 1] = coefficients[n] / (n + 1);
  UNROLLED(n, DEGREE + 1) series = fma(series, rest, coefficients[DEGREE - n]);
  return series * __hiloint2double((__double2loint(shifted) + 1023) << 20, 0);
}

// 1 / x for an x from 1 to the number of experts. Each of Newton's steps doubles the bits that are right.
inline double reciprocal(double x) {
  double inverse = fast_reciprocal(float(x));
  UNROLLED(step, 2) inverse = fma(fma(-x, inverse, 1.), inverse, inverse);
  return inverse;
}

// Replaces logits by score + bias.
inline void score_and_bias(float (&keys)[PER_LANE], const float (&bias)[PER_LANE], const bool (&exists)[PER_LANE]) {
  double scores[PER_LANE];
  if constexpr (SIGMOID) {
    UNROLLED(i, PER_LANE) {
      const double odds = exp_of_negative(-fabsf(clamped(keys[i])));
      scores[i] = (keys[i] < 0.f ? odds : 1.) * reciprocal(1. + odds);
    }
  } else {
    float row_max = -FLOAT_MAX;
    UNROLLED(i, PER_LANE) if (exists[i]) row_max = fmaxf(row_max, clamped(keys[i]));
    row_max = warp_max<TOKEN_LANES>(row_max);
    double row_sum = 0.;
    UNROLLED(i, PER_LANE) {
      scores[i] = exp_of_negative(double(exists[i] ? clamped(keys[i]) : -infinity()) - row_max);
      row_sum += scores[i];
    }
    const double inverse = reciprocal(warp_sum<TOKEN_LANES>(row_sum));
    UNROLLED(i, PER_LANE) scores[i] *= inverse;
  }
  UNROLLED(i, PER_LANE) keys[i] = keys[i] == keys[i] ? float(scores[i] + bias[i]) : keys[i];
}

// Whether this lane's group is among the best. It counts the groups that beat its own.
inline bool in_best_groups(const float (&keys)[PER_LANE], int top_groups) {
  float first = -infinity(), second = -infinity();
  const auto meet = [&](float key) { second = fmaxf(second, fminf(first, key)), first = fmaxf(first, key); };
  UNROLLED(i, PER_LANE) meet(keys[i]);
  UNROLLED(step, 5) if (1 << step < LANES) {
    const float other_first = __shfl_xor_sync(~0u, first, 1 << step), other_second = __shfl_xor_sync(~0u, second, 1 << step);
    meet(other_first), meet(other_second);
  }
  const float worth = Bias::present ? clamped(first + second) : first;
  int ahead = 0;
  UNROLLED(group, GROUPS) {
    const float other = __shfl_sync(~0u, worth, group * LANES, TOKEN_LANES);
    ahead += group < token_lane() / LANES ? other >= worth : other > worth;
  }
  return ahead < top_groups;
}

// Lane k gets the expert with the k-th largest key. A lane's own experts are `first`, `first + LANES` and so on.
inline int choose(int (&keys)[PER_LANE], int first, int top_k) {
  int chosen = 0;
#pragma unroll 1  // the kernel is so brief that fetching its code is much of its time
  for (int k = 0; k < top_k; ++k) {
    int best = keys[0], place = 0;
    UNROLLED(i, PER_LANE) best = max(best, keys[i]);
    const bool has_best = best == warp_max<TOKEN_LANES>(best);
    UNROLLED(i, PER_LANE) if (keys[PER_LANE - 1 - i] == best) place = PER_LANE - 1 - i;
    const int own = has_best ? first + place * LANES : 0x7fffffff, expert = warp_min<TOKEN_LANES>(own);
    UNROLLED(i, PER_LANE) if (own == expert && place == i) keys[i] = INELIGIBLE;
    if (token_lane() == k) chosen = expert;
  }
  return chosen;
}

KERNEL(THREADS) route_forward(const __grid_constant__ Args args) {
  const Token token(args.logits);
  const int group = token_lane() / LANES, member = token_lane() % LANES, size = args.group_size, first = group * size + member;
  pdl_wait(token.row);
  if (token.index >= args.logits.tokens) return;

  bool exists[PER_LANE];
  float keys[PER_LANE], bias[PER_LANE];
  UNROLLED(i, PER_LANE) {
    exists[i] = group < GROUPS && member + i * LANES < size;
    keys[i] = token.logit(first + i * LANES, exists[i]);
    bias[i] = args.bias.number(exists[i] ? first + i * LANES : 0, 0.f);
  }
  if constexpr (Bias::present) score_and_bias(keys, bias, exists);
  UNROLLED(i, PER_LANE) keys[i] = exists[i] ? clamped(keys[i]) : -infinity();

  const bool is_eligible = GROUPS == 1 || in_best_groups(keys, args.top_groups);
  int candidates[PER_LANE];
  UNROLLED(i, PER_LANE) candidates[i] = is_eligible ? ordered(keys[i]) : INELIGIBLE;
  const int expert = choose(candidates, first, args.top_k);

  const bool has_expert = token_lane() < args.top_k;
  const float logit = token.logit(expert), weight = Weighting(token, logit, has_expert)(logit);
  if (has_expert) {
    args.experts[token.index * args.top_k + token_lane()] = expert;
    args.weights[token.index * args.top_k + token_lane()] = weight * args.scale;
  }
}
