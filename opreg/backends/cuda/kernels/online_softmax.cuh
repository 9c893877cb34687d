// FlashAttention's online softmax, on scores in an accumulator's layout.
#pragma once
#include "varlen.cuh"

// The first row_max. It is finite, so that a row whose keys are all hidden does not become NaN.
constexpr float LOWEST = -3.402823466e38f;

// Beyond this, rounding row_max · log2(e) would cost the weights digits, and from 2^28 on it could overflow them.
constexpr float LARGEST_FUSED_MAX = 1024.f;

// How q·k becomes a score: `cap`, and then times `unit`. That is positive, so it can wait until the maximum is known.
struct ScoreScale {
  float unit, tanh_unit;

  explicit ScoreScale(const Scoring& scoring) {
    const float scale = scoring.scale * scoring.k_scale.number(0, 1.f);
    unit = CAPPED ? scoring.softcap : KScale::present ? fmaxf(scale, 1e-30f) : scale;
    tanh_unit = CAPPED ? 2 * LOG2E * scale * fast_reciprocal(scoring.softcap) : 0.f;
  }

  // The hardware's tanh has 11 bits, too few for a score that the cap then multiplies.
  template <int COUNT> void cap(float (&scores)[COUNT]) const {
    if (CAPPED) UNROLLED(i, COUNT) scores[i] = fmaf(fast_reciprocal(1.f + fast_exp2(scores[i] * tanh_unit)), -2.f, 1.f);
  }
};

// A row's `row_max` is one of its scores, and at most this far below the highest. After the first few tiles it then
// seldom moves, and nothing needs rescaling. With a wider gap, a key could take nearly all the weight without that being
// exactly 1. Rounding it would then spoil the gradients, which are differences from that key's value.
constexpr float MAX_GAP = 1.f;

// ROWS is 2 for both of a thread's rows, or 1 if the second is padding, whose weights are then 0.
template <int ROWS> struct OnlineSoftmax {
  ScoreScale scale;
  float row_max[ROWS], rescale[ROWS];
  float row_sum[ROWS];                     // each thread of a quad has part of it
  bool has_moved = false, is_huge = true;  // any `row_max` of the warp

  explicit OnlineSoftmax(const Scoring& scoring) : scale(scoring) { UNROLLED(h, ROWS) row_max[h] = LOWEST, row_sum[h] = 0.f; }

  // Turns q·k into weights, for the keys from `key0` on. The sum of the earlier values then needs `rescale_sum`.
  template <int COUNT> void add_keys(float (&scores)[COUNT], const KeyMask& mask, int key0) {
    scale.cap(scores);
    mask.apply(scores, key0);
    update_max(scores);
    // Usually one instruction scales a score and subtracts the maximum.
    float factor = scale.unit * LOG2E, shift[ROWS];
    UNROLLED(h, ROWS) shift[h] = row_max[h] * -LOG2E;
    if (is_huge) {
      UNROLLED(i, COUNT) scores[i] = scores[i] * scale.unit - row_max[i / 2 % ROWS];
      UNROLLED(h, ROWS) shift[h] = 0.f;
      factor = LOG2E;
    }
    UNROLLED(i, COUNT) {
      const int h = i / 2 % 2;
      if (h < ROWS) scores[i] = fast_exp2(fmaf(scores[i], factor, shift[h])), row_sum[h] += scores[i];
      else scores[i] = 0.f;
    }
  }

  template <int COUNT> void rescale_sum(float (&sum)[COUNT]) const {
    if (has_moved) UNROLLED(i, COUNT) if (i / 2 % 2 < ROWS) sum[i] *= rescale[i / 2 % 2];
  }

 private:
  template <int COUNT> void update_max(const float (&scores)[COUNT]) {
    float own[ROWS];
    UNROLLED(h, ROWS) {
      float highest[] = {scores[2 * h], scores[2 * h + 1]};  // two chains, for half the latency
      UNROLLED(j, COUNT / 4 - 1) UNROLLED(e, 2) highest[e] = fmaxf(highest[e], scores[4 * (j + 1) + 2 * h + e]);
      own[h] = fmaxf(highest[0], highest[1]) * scale.unit;
    }
    has_moved = __any_sync(~0u, fmaxf(own[0] - row_max[0], own[ROWS - 1] - row_max[ROWS - 1]) > MAX_GAP);
    if (!has_moved) return;
    UNROLLED(h, ROWS) {
      const float highest = quad_max(own[h]), new_max = highest - row_max[h] > MAX_GAP ? highest : row_max[h];
      rescale[h] = exp_shifted(row_max[h], new_max), row_max[h] = new_max, row_sum[h] *= rescale[h];
    }
    is_huge = __any_sync(~0u, fmaxf(fabsf(row_max[0]), fabsf(row_max[ROWS - 1])) > LARGEST_FUSED_MAX);
  }
};

// Rounds an accumulator to U. Every four words are then the A operand of a product over 16 of its columns.
template <class U, int COUNT> void round_pairs(u32 (&words)[COUNT / 2], const float (&values)[COUNT]) {
  UNROLLED(i, COUNT / 2) words[i] = round_pair(U{}, values[2 * i], values[2 * i + 1]);
}
