// Attention's dk and dv. Here rows are keys. A masked key is computed like any other, and then stored as zeros.
//
// Constants: BIAS_GRADIENT, to store each batch's gradient of the key bias, as float32; those of attention_consumer.cuh.

#include "attention_consumer.cuh"

struct KeyGradients {
  static_assert(BATCHES_PER_PAIR == 1);
  static constexpr int ROW_OPERANDS = 2;
  static Operand row_operand(int i) { return i == 0 ? K : V; }
  using Scratch = Tile;
  struct Products { float scores[SCORES], d_probs[SCORES]; };

  const Consumer& consumer;
  Scratch& scratch;
  Key keys[2];
  Fragment k, v;
  Accumulator dk, dv;
  float d_bias[2];
  bool any_shifted;

  void multiply(const Step& step, Products& products) {
    if (CONSUMER_PAIRS == 2) wgmma_wait();  // frees the registers of the last step's weights
    wgmma_fence();
    k.times(step.slot.tiles[0], step.first, products.scores);
    v.times(step.slot.tiles[1], step.first, products.d_probs);
  }

  template <class Values> void finish(const Step& step, Products& products, const Values& bias) {
    fence_operand(products.scores), fence_operand(products.d_probs);
    const QueryStats& queries = step.slot.query_stats;
    if (step.first == 0) any_shifted = __any_sync(~0u, queries.any_shifted);
    u32 probabilities[SCORES / 2], d_scores[SCORES / 2];
    auto query = [&](int stat, int i) { return queries.stats[stat](step.first, i); };
    specialize(any_shifted, [&](bool shifted) {
      UNROLLED(word, SCORES / 2) {
        const float key_bias = keys[word % 2].bias[0];
        float p[2], d[2];
        UNROLLED(e, 2) {
          const int i = 2 * word + e;
          const float score = fmaf(products.scores[i], consumer.args.scale, bias[i]);
          const float row_max = query(QueryStats::ROW_MAX, i), log_sum = query(QueryStats::LOG_SUM, i);
          p[e] = exp_score(shifted, score, key_bias, key_bias * LOG2E, row_max, log_sum);
          d[e] = p[e] * (products.d_probs[i] - query(QueryStats::DELTA, i));
          if (BIAS_GRADIENT) d_bias[word % 2] += d[e];
        }
        probabilities[word] = round_pair(T{}, p[0], p[1]), d_scores[word] = round_pair(T{}, d[0], d[1]);
      }
    });
    wgmma_fence();
    dv.add(probabilities, step.slot.tiles[1], step.first);
    dk.add(d_scores, step.slot.tiles[0], step.first);
    wgmma_commit();
  }

  void run() {
    const Args& args = consumer.args;
    const BatchRows rows = consumer.batch_rows(0);
    UNROLLED(h, 2) keys[h] = Key(args, rows.coord, {rows.row(h), rows.has(h)});
    consumer.take_rows(0, [&](int, const Fragment& tokens) { k = tokens; });
    consumer.take_rows(1, [&](int, const Fragment& tokens) { v = tokens; });
    consumer.mainloop(*this);
    auto is_masked = [&](int h) { return keys[h].term() == -infinity(); };
    auto store = [&](Operand operand, Accumulator& sums, float factor) {
      Fragment result = sums.rounded([&](int, float sum) { return sum * factor; });
      UNROLLED(i, D / 4) if (is_masked(i % 2)) result.words[i] = 0;
      rows.store(operand, result, scratch);
    };
    store(FIRST_RESULT, dk, args.scale), store(SECOND_RESULT, dv, 1.f);
    if (BIAS_GRADIENT) UNROLLED(h, 2) {
      const float sum = quad_sum(d_bias[h]);
      if (rows.has(h) && first_column() == 0) args.matrix<float>(D_BIAS, rows.coord)[rows.row(h)] = is_masked(h) ? 0.f : sum;
    }
  }
};

KERNEL(THREADS, 1) attention_key_gradients(const __grid_constant__ Args args) { warp_specialized<KeyGradients>(args); }
