// Attention's forward.
//
// FlashAttention's running maximum would cost a fifth of the time. Instead `row_max` is a guess, 0 at first, and is
// updated only when a row's sum leaves the range in which T holds the exponentials well.
//
// `row_sum` adds the *rounded* exponentials, as they enter the matmul with v. Then the weights add up to exactly 1, and
// what the values have in common cancels in the backward. The tensor cores take that sum, as a product with ones. The
// backward normalises its exponentials before it rounds them, so the LSE in row_stats comes from the unrounded sum.
//
// Constants: TRAINING, to store row_stats and the output's rounding remainder; those of attention_consumer.cuh.

#include "attention_consumer.cuh"

// The range for the sums of a thread's two rows. An exponential that overflows T makes its sum infinite.
constexpr float MIN_SUM = same_type<T, half> ? 0x1p-4f : 0x1p-30f, MAX_SUM = same_type<T, half> ? 0x1p17f : 0x1p30f;

// One batch's output so far, and the softmax's state for a thread's two rows.
struct Output {
  Accumulator out;
  float row_max[2] = {}, row_sum[2] = {};
  float unrounded[2] = {};  // each thread of a quad has part of the row's sum
  bool shifted = false, below_min = true;  // for some row of the warp: row_max is not 0; row_sum is under MIN_SUM

  template <class Values> void add(const Step& step, float (&scores)[SCORES], float scale, const Values& bias) {
    const KeyTerms& keys = step.slot.keys;
    float new_sum[4], added[2];  // each row's sum with this step, twice; the step's unrounded sums
    u32 terms[SCORES / 2];
    fence_operand(out.at);

    auto exponentiate = [&](auto term_at) {
      constexpr u32 ONES = same_type<T, half> ? 0x3c003c00 : 0x3f803f80;
      UNROLLED(i, 4) new_sum[i] = row_sum[i / 2];
      UNROLLED(i, SCORES / 2) {
        const float low = term_at(2 * i), high = term_at(2 * i + 1);
        terms[i] = round_pair(T{}, low, high), added[i % 2] = i < 2 ? low + high : added[i % 2] + (low + high);
      }
      UNROLLED(i, SCORES / 8) mma_sync(T{}, new_sum, slice<4>(terms, 4 * i), ONES, ONES);
    };
    specialize(shifted, [&](bool shifted) {
      exponentiate([&](int i) {
        scores[i] = fmaf(scores[i], scale, bias[i]);
        return exp_score(shifted, scores[i], keys.plain(step.first, i), keys.base2(step.first, i), row_max[i / 2 % 2]);
      });
    });
    bool in_range = new_sum[0] + new_sum[2] <= MAX_SUM;
    if (below_min) in_range &= fminf(new_sum[0], new_sum[2]) >= MIN_SUM;
    below_min = false;
    if (__any_sync(~0u, !in_range)) {
      float all[SCORES];
      UNROLLED(i, SCORES) {
        const float term = keys.plain(step.first, i);
        all[i] = term == -infinity() ? term : scores[i] + term;  // a masked NaN stays out
      }
      update_row_max(all);
      exponentiate([&](int i) { return exp_shifted(all[i], row_max[i / 2 % 2]); });
    }
    UNROLLED(h, 2) row_sum[h] = new_sum[2 * h], unrounded[h] += added[h];

    wgmma_fence();
    out.add(terms, step.slot.tiles[1], step.first);
    wgmma_commit();
  }

  void update_row_max(const float (&scores)[SCORES]) {
    UNROLLED(h, 2) {
      float new_max = -infinity();
      UNROLLED(j, SCORES / 2) new_max = fmaxf(new_max, scores[j / 2 * 4 + 2 * h + j % 2]);
      new_max = quad_max(new_max);
      // The sum so far counts as one more score, so that the new sum comes out near 1.
      const float so_far = row_sum[h];
      if (so_far != 0.f) new_max = fmaxf(new_max, row_max[h] + __log2f(so_far) * (1 / LOG2E));
      if (new_max == -infinity()) new_max = row_max[h], below_min = true;
      const float rescale = so_far == 0.f ? 0.f : fast_exp2((row_max[h] - new_max) * LOG2E);
      UNROLLED(i, D / 4) out.at[i / 2 * 4 + 2 * h + i % 2] *= rescale;
      row_sum[h] *= rescale, unrounded[h] *= rescale, row_max[h] = new_max;
    }
    shifted = __any_sync(~0u, row_max[0] != 0.f || row_max[1] != 0.f), below_min = __any_sync(~0u, below_min);
  }

  void epilogue(const BatchRows& rows, Tile& scratch) {
    float inverse[2];
    UNROLLED(h, 2) {
      const float sum = TRAINING ? quad_sum(unrounded[h]) : 0.f;
      inverse[h] = row_sum[h] == 0.f ? 0.f : fast_reciprocal(row_sum[h]);
      if (TRAINING && rows.has(h) && first_column() == 0) {
        *rows.row_stat(0, h) = row_max[h], *rows.row_stat(1, h) = sum == 0.f ? infinity() : __log2f(sum);
      }
    }
    const Fragment result = out.rounded([&](int i, float sum) { return sum * inverse[i / 2 % 2]; });
    rows.store(OUT, result, scratch);
    auto remainder = [&](int i, float sum) { return sum * inverse[i / 2 % 2] - result[i]; };
    if (TRAINING) rows.store(REMAINDER, out.rounded(remainder), scratch);
  }
};

struct Forward {
  static_assert(BATCHES_PER_PAIR == 1);
  static constexpr int ROW_OPERANDS = 1;
  static Operand row_operand(int) { return Q; }
  using Scratch = Tile;
  using Products = float[SCORES];

  const Consumer& consumer;
  Scratch& scratch;
  Fragment q;
  Output output;

  void multiply(const Step& step, Products& scores) { wgmma_fence(), q.times(step.slot.tiles[0], step.first, scores); }
  template <class Values> void finish(const Step& step, Products& scores, const Values& bias) {
    fence_operand(scores);
    output.add(step, scores, consumer.args.scale, bias);
  }
  void run() {
    consumer.take_rows(0, [&](int, const Fragment& rows) { q = rows; });
    consumer.mainloop(*this);
    output.epilogue(consumer.batch_rows(0), scratch);
  }
};

KERNEL(THREADS, 1) attention_forward(const __grid_constant__ Args args) { warp_specialized<Forward>(args); }
