// Attention's dq, and the gradient of the pair bias.
//
// A shared bias's gradient is a sum over batches, and an atomic add for each batch would take twice as long as all the
// rest. So a warpgroup interleaves BATCHES_PER_PAIR batches, and first adds up their terms in registers.
//
// Constants: BIAS_GRADIENT; STORE_WIDTH, the elements in each store of an unshared bias's gradient, or 0 if the bias is
// shared; those of attention_consumer.cuh.

#include "attention_consumer.cuh"

// A score's gradient is its exponential times (grad · v · inverse + offset), so the exponentials need no normalising.
struct alignas(16) Query { float inverse, offset, row_max; };

struct QueryGradients {
  static constexpr int ROW_OPERANDS = 4;
  static Operand row_operand(int i) { return i == 0 ? Q : i == 1 ? GRAD : i == 2 ? OUT : REMAINDER; }
  // The registers cannot hold every batch's rows.
  struct Scratch {
    Tile q[BATCHES_PER_PAIR], grad[BATCHES_PER_PAIR];
    Query queries[BATCHES_PER_PAIR][64];
  };
  struct Products {  // and what `finish` reads from shared memory, which loads while the wgmmas run
    float scores[SCORES], d_probs[SCORES], plain[SCORES / 2], base2[SCORES / 2];
    Query queries[2];
  };

  const Consumer& consumer;
  Scratch& scratch;
  const Args& args = consumer.args;
  // Under determinism a block keeps to one row tile of one group, and its first item says which copy is its own.
  Tiled<float> bias_sums = consumer.in(args.bias_sums + Work(args, blockIdx.x, 0).index_in_group * args.copy_size);
  Accumulator dq[BATCHES_PER_PAIR];
  float d_bias[SCORES];
  bool shifted;
  Fragment q, grad;  // of the next batch

  // Fills the scratch space, and stores the QueryStats that dk and dv need. Returns whether any row_max is not 0.
  bool prologue() {
    struct { float row_max, log_sum, delta; } queries[BATCHES_PER_PAIR][2] = {};
    UNROLLED(m, BATCHES_PER_PAIR) UNROLLED(h, 2) {
      const BatchRows rows = consumer.batch_rows(m);
      queries[m][h].row_max = load<1, true>(rows.row_stat(0, h), 0, 1, rows.has(h))[0];
      queries[m][h].log_sum = load<1, true>(rows.row_stat(1, h), 0, 1, rows.has(h))[0];
    }
    __syncwarp();
    Fragment grads[BATCHES_PER_PAIR], outs[BATCHES_PER_PAIR];
    consumer.take_rows(0, [&](int m, const Fragment& rows) { rows.store(scratch.q[m]); });
    consumer.take_rows(1, [&](int m, const Fragment& rows) { grads[m] = rows, rows.store(scratch.grad[m]); });
    consumer.take_rows(2, [&](int m, const Fragment& rows) { outs[m] = rows; });
    consumer.take_rows(3, [&](int m, const Fragment& remainder) {
      UNROLLED(i, D / 2) {
        float& delta = queries[m][i / 2 % 2].delta;
        delta = fmaf(outs[m][i] + remainder[i], grads[m][i], delta);
      }
    });
    bool shifted = false;
    UNROLLED(m, BATCHES_PER_PAIR) {
      const BatchRows rows = consumer.batch_rows(m);
      const bool any_shifted = __any_sync(~0u, queries[m][0].row_max != 0.f || queries[m][1].row_max != 0.f);
      QueryStats& kept = args.query_stats[i64(rows.batch) * args.row_tiles.divisor * 2 + rows.top / 64];
      if (rows.count > 0) kept.shifted[threadIdx.x % 128 / 32] = any_shifted;
      shifted |= any_shifted;
      UNROLLED(h, 2) {
        const float row_max = queries[m][h].row_max, delta = quad_sum(queries[m][h].delta);
        const float log_sum = rows.has(h) ? queries[m][h].log_sum : infinity(), inverse = fast_exp2(-log_sum);
        const int row = first_row() + 8 * h, stat = threadIdx.x % 4;  // each thread of a quad stores one stat
        const float value = stat == QueryStats::ROW_MAX ? row_max : stat == QueryStats::LOG_SUM ? log_sum : delta;
        store_if<4>(rows.count > 0 && stat < 3, &kept.stats[stat][row], reinterpret_cast<const u32*>(&value));
        scratch.queries[m][row] = {inverse, -delta * inverse, row_max};
      }
    }
    return named_barrier_any(1 + threadIdx.x / 128, 128, shifted);
  }

  void reload(int m) { q = Fragment(scratch.q[m]), grad = Fragment(scratch.grad[m]); }

  void multiply(const Step& step, Products& products) {
    UNROLLED(i, SCORES / 2) {
      const int element = i / 2 * 4 + i % 2;
      products.plain[i] = step.slot.keys.plain(step.first, element);
      products.base2[i] = step.slot.keys.base2(step.first, element);
    }
    UNROLLED(h, 2) products.queries[h] = scratch.queries[step.m][first_row() + 8 * h];
    wgmma_fence();
    q.times(step.slot.tiles[0], step.first, products.scores);
    grad.times(step.slot.tiles[1], step.first, products.d_probs);
  }

  template <class Values> void finish(const Step& step, Products& products, const Values& bias) {
    fence_operand(products.scores), fence_operand(products.d_probs);
    if (BATCHES_PER_PAIR > 1) reload((step.m + 1) % BATCHES_PER_PAIR);
    u32 d_scores[SCORES / 2];
    UNROLLED(word, SCORES / 2) {
      const Query& query = products.queries[word % 2];
      float d[2];
      UNROLLED(e, 2) {
        const int i = 2 * word + e, key = word / 2 * 2 + e;
        const float score = fmaf(products.scores[i], args.scale, STAGED_BIAS ? without_nan(bias[i]) : bias[i]);
        d[e] = exp_score(shifted, score, products.plain[key], products.base2[key], query.row_max)
            * fmaf(products.d_probs[i], query.inverse, query.offset);
        d_bias[i] = step.m == 0 ? d[e] : d_bias[i] + d[e];
      }
      d_scores[word] = round_pair(T{}, d[0], d[1]);
    }
    if (BIAS_GRADIENT) fence_operand(d_bias);  // or the compiler would delay the additions, and run out of registers
    wgmma_fence();
    dq[step.m].add(d_scores, step.slot.tiles[0], step.first);
    wgmma_commit();
    if (BIAS_GRADIENT && step.m == BATCHES_PER_PAIR - 1) store_d_bias(step.left);
  }

  template <int WIDTH = STORE_WIDTH> void store_d_bias(int left) {
    if constexpr (WIDTH == 0) {
      UNROLLED(i, SCORES / 4) red_add_v4(bias_sums.address(4 * i), d_bias + 4 * i);
      bias_sums.advance(STEP);
    } else {
      const BatchRows rows = consumer.batch_rows(0);
      UNROLLED(h, 2) {
        Bias* start = args.matrix<Bias>(D_BIAS, rows.coord) + (rows.row(h) * args.step(D_BIAS) + left + first_column());
        const int count = rows.has(h) ? args.columns() - left - first_column() : 0;
        UNROLLED(j, SCORES / 4) UNROLLED(e, 2 / WIDTH) {
          store<true>(start, 8 * j + e, 1, rounded<Bias>(slice<WIDTH>(d_bias, 4 * j + 2 * h + e)), 8 * j + e < count);
        }
      }
    }
  }

  void run() {
    auto body = [&](bool any_shifted) {
      shifted = any_shifted;
      reload(0);
      consumer.mainloop(*this);
    };
    specialize(prologue(), body);
    auto scaled = [&](int, float sum) { return sum * args.scale; };
    UNROLLED(m, BATCHES_PER_PAIR) consumer.batch_rows(m).store(FIRST_RESULT, dq[m].rounded(scaled), scratch.q[m]);
  }
};

KERNEL(THREADS, 1) attention_query_gradients(const __grid_constant__ Args args) { warp_specialized<QueryGradients>(args); }
