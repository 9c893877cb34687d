// What both passes of routing share. A token has TOKEN_LANES lanes of a warp, and the k-th takes its k-th expert.
//
// Constants: T, the logits' dtype; THREADS, in a block; TOKEN_LANES; SIGMOID, or else softmax; NORMALIZE.
#pragma once
constexpr bool EXACT = true;  // for activations.cuh
#include "activations.cuh"
#include "warp.cuh"

constexpr bool ALL_LOGITS_COUNT = !SIGMOID && !NORMALIZE;  // otherwise a weight depends on the chosen logits alone

inline int token_lane() { return threadIdx.x % TOKEN_LANES; }

struct Logits {
  const T* data;
  i64 tokens, width, strides[2];
};

struct Token {
  i64 index;
  const T* row;
  i64 step;
  int width;

  explicit Token(const Logits& logits)
      : index(i64(blockIdx.x) * (THREADS / TOKEN_LANES) + threadIdx.x / TOKEN_LANES), row(logits.data + index * logits.strides[0]),
        step(logits.strides[1]), width(logits.width) {}

  float logit(int expert, bool in_bounds = true) const { return load<1, true>(row, expert * step, 1, in_bounds)[0]; }
};

// Turns a token's logits into weights, before the scale. The largest exponent is taken off, so that no sum underflows.
class Weighting {
  float row_max = -FLOAT_MAX, row_sum = 0.f;

  // sigmoid(x) is exp(min(x, 0)) · sigmoid(|x|).
  static float exponent(float x) { return SIGMOID ? fminf(x, 0.f) : x; }
  float term(float x) const { return expf(exponent(x) - row_max) * (SIGMOID ? Sigmoid::value(fabsf(x)) : 1.f); }

 public:
  // `chosen` is the logit of this lane's expert, if it `has_expert`. The row is in the L1 after its first reading.
  Weighting(const Token& token, float chosen, bool has_expert) {
    if constexpr (SIGMOID && !NORMALIZE) return;
    const auto each_counted = [&](auto body) {
      if constexpr (ALL_LOGITS_COUNT) {
        for (int expert = token_lane(); expert < token.width; expert += TOKEN_LANES) body(token.logit(expert));
      } else {
        body(has_expert ? chosen : -infinity());
      }
    };
    each_counted([&](float x) { row_max = fmaxf(row_max, exponent(x)); });
    row_max = warp_max<TOKEN_LANES>(row_max);
    each_counted([&](float x) { row_sum += term(x); });
    row_sum = warp_sum<TOKEN_LANES>(row_sum);
  }

  float operator()(float x) const {
    return SIGMOID && !NORMALIZE ? Sigmoid::value(x) : term(x) / (row_sum == 0.f ? 1.f : row_sum);
  }
};
