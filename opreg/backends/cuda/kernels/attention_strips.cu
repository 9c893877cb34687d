// Attention's forward, and its passes for dq and for dk and dv.
//
// A block keeps one strip of 128 rows of the bias, which so stays in its L1, and goes through the matrices that share
// it. A row is a query, and keys stream past; for dk and dv it is the other way round. The block has CREWS of two
// warpgroups, and each crew works on a matrix of its own, with its own pipeline.
//
// Constants: Pass; CREWS; STEP, the columns that the backward takes at a time; SHARED_BYTES; those of attention.cuh.

#include "attention.cuh"

struct Args : Call {
  Divider strips, blocks;  // of a group: blocks that run side by side read the same matrices, and meet in the L2
  float scale;
};

// A stage is refilled two turns after its own, because its last product runs on into the next turn.
constexpr int STAGES = 4, AHEAD = 2;

struct Stage {
  Tile first, second;  // k and v, or q and the gradient
  union {
    MaskTile mask;
    Normalizers normalizers;
  };
};
static_assert(sizeof(Stage[CREWS][STAGES]) <= SHARED_BYTES);

// One matrix, as one warpgroup sees it.
struct Rows {
  const Args& args;
  Index batch;
  Place place;
  int top, count;  // `count` rows from `top` on exist

  T* of(Operand operand) const { return args.matrix(operand, place) + top * args.step(operand); }
  void load(Held& held, Operand operand) const { held.load(of(operand), args.step(operand), count); }
  void store(Sums& sums, Operand operand, const float (&factors)[2]) const { sums.store(of(operand), args.step(operand), count, factors); }
  float* statistic(int line, int h) const {
    return args.matrix<float>(STATISTICS, place) + (line * args.step(STATISTICS) + top + first_row() + 8 * h);
  }
  bool has(int h) const { return first_row() + 8 * h < count; }
};

template <int COUNT> void load_bias(BiasRun (&bias)[COUNT], const T* tile, int first) {
  UNROLLED(i, COUNT) bias[i] = load<8, true>(tile, (first / 16 + i) * 1024, 1);
}

// A running maximum would cost a fifth of the time. Instead terms are taken below a guess at it, 0 at first, and the
// guess is corrected only when a row's total leaves the range in which T holds the terms well.
struct Forward {
  static constexpr bool BY_QUERY = true;
  static constexpr float LEAST = same_type<T, half> ? 0x1p-4f : 0x1p-30f, MOST = same_type<T, half> ? 0x1p15f : 0x1p30f;
  Held q;
  Sums out;
  float peak[2] = {}, shift[2] = {}, total[2] = {};

  Forward(const Rows& rows) { rows.load(q, Q); }

  void visit(const Stage& stage, const T* bias_tile, float scale) {
    BiasRun bias[4];
    float scores[32];
    load_bias(bias, bias_tile, 0);
    begin_products();
    q.times(stage.first, 0, scores);
    stage.mask.add_to(scores, 0);
    commit_products();
    await_products();
    settled(scores), settled(out.at);

    u32 terms[16];
    float grown[2];
    auto exponentiate = [&](auto exponent) {
      float sums[2] = {};
      UNROLLED(i, 16) {
        const float low = fast_exp2(exponent(2 * i)), high = fast_exp2(exponent(2 * i + 1));
        terms[i] = round_two(T{}, low, high), sums[i % 2] += low + high;
      }
      UNROLLED(h, 2) grown[h] = total[h] + row_sum(sums[h]);
    };
    exponentiate([&](int i) { return fmaf(scores[i], scale * LOG2E, fmaf(bias[i / 8][i % 8], LOG2E, shift[i / 2 % 2])); });

    if (__any_sync(~0u, !(LEAST <= grown[0] && grown[0] <= MOST && LEAST <= grown[1] && grown[1] <= MOST))) {
      float highest[2] = {-infinity(), -infinity()};
      UNROLLED(i, 32) {
        if (scores[i] != -infinity()) scores[i] = fmaf(scores[i], scale, bias[i / 8][i % 8]);  // a masked NaN stays out
        highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i]);
      }
      UNROLLED(h, 2) {
        float better = across_row(highest[h], [](float a, float b) { return fmaxf(a, b); });
        // What is summed already counts as one more score, so the total comes out near 1.
        if (total[h] != 0.f) better = fmaxf(better, peak[h] + __log2f(total[h]) / LOG2E);
        if (better == -infinity()) better = peak[h];
        const float shrink = total[h] == 0.f ? 0.f : fast_exp2((peak[h] - better) * LOG2E);
        UNROLLED(i, D / 4) out.at[i / 2 * 4 + 2 * h + i % 2] *= shrink;
        total[h] *= shrink, peak[h] = better;
        // The quick form is not exact enough beside a huge peak. A NaN sends such a row here on every turn.
        shift[h] = fabsf(better) < 256.f ? -better * LOG2E : infinity() - infinity();
      }
      exponentiate([&](int i) { return (scores[i] - peak[i / 2 % 2]) * LOG2E; });
    }
    UNROLLED(h, 2) total[h] = grown[h];

    begin_products();
    out.add(terms, stage.second, 0);
    commit_products();
  }

  void finish(const Rows& rows) {
    float inverse[2];
    UNROLLED(h, 2) {
      inverse[h] = total[h] == 0.f ? 0.f : fast_reciprocal(total[h]);
      if (rows.has(h) && first_column() == 0) {
        *rows.statistic(0, h) = peak[h], *rows.statistic(1, h) = total[h] == 0.f ? infinity() : __log2f(total[h]);
      }
    }
    rows.store(out, OUT, inverse);
  }
};

// A score's gradient is its probability times (grad · v - delta), where delta is grad · out.
struct QueryGradients {
  static constexpr bool BY_QUERY = true;
  Held q, grad;
  Sums dq;
  float peak[2], logarithm[2], delta[2] = {};

  QueryGradients(const Rows& rows) {
    Held out;
    rows.load(q, Q), rows.load(grad, GRAD), rows.load(out, OUT);
    UNROLLED(h, 2) {
      peak[h] = rows.has(h) ? *rows.statistic(0, h) : 0.f;
      logarithm[h] = rows.has(h) ? *rows.statistic(1, h) : infinity();
    }
    UNROLLED(i, D / 4) UNROLLED(e, 2) delta[i % 2] = fmaf(Run<T, 2>{out.words[i]}[e], Run<T, 2>{grad.words[i]}[e], delta[i % 2]);
    Normalizers& kept = rows.args.normalizers[(i64(rows.batch) * rows.args.strips.size * 128 + rows.top) / 64];
    UNROLLED(h, 2) {
      const int row = first_row() + 8 * h;
      delta[h] = row_sum(delta[h]);
      if (first_column() == 0) kept.peak[row] = peak[h], kept.logarithm[row] = logarithm[h], kept.delta[row] = delta[h];
    }
  }

  void visit(const Stage& stage, const T* bias_tile, float scale) {
    UNROLLED(turn, 64 / STEP) {
      BiasRun bias[STEP / 16];
      float scores[STEP / 2], products[STEP / 2];
      load_bias(bias, bias_tile, turn * STEP);
      begin_products();
      q.times(stage.first, turn * STEP, scores);
      stage.mask.add_to(scores, turn * STEP);
      grad.times(stage.second, turn * STEP, products);
      commit_products();
      await_products();
      settled(scores), settled(products);

      u32 d_scores[STEP / 4];
      auto gradient = [&](int i, int h) {
        return probability(scores[i], scale, bias[i / 8][i % 8], peak[h], logarithm[h]) * (products[i] - delta[h]);
      };
      UNROLLED(i, STEP / 4) d_scores[i] = round_two(T{}, gradient(2 * i, i % 2), gradient(2 * i + 1, i % 2));
      begin_products();
      dq.add(d_scores, stage.first, turn * STEP);
      commit_products();
    }
  }

  void finish(const Rows& rows) { rows.store(dq, FIRST_RESULT, {rows.args.scale, rows.args.scale}); }
};

// Here a masked key is a row. It is worked out like any other, and then stored as zeros.
struct KeyGradients {
  static constexpr bool BY_QUERY = false;
  Held k, v;
  Sums dk, dv;

  KeyGradients(const Rows& rows) { rows.load(k, K), rows.load(v, V); }

  void visit(const Stage& stage, const T* bias_tile, float scale) {
    UNROLLED(turn, 64 / STEP) {
      BiasRun bias[STEP / 16];
      float scores[STEP / 2], products[STEP / 2];
      load_bias(bias, bias_tile, turn * STEP);
      begin_products();
      k.times(stage.first, turn * STEP, scores);
      v.times(stage.second, turn * STEP, products);
      commit_products();
      await_products();
      settled(scores), settled(products);

      u32 probabilities[STEP / 4], d_scores[STEP / 4];
      UNROLLED(i, STEP / 4) {
        auto pair = [&](const float* line) { return *reinterpret_cast<const float2*>(line + turn * STEP + i / 2 * 8 + first_column()); };
        const float2 peak = pair(stage.normalizers.peak), logarithm = pair(stage.normalizers.logarithm), delta = pair(stage.normalizers.delta);
        const float low = probability(scores[2 * i], scale, bias[i / 4][i % 4 * 2], peak.x, logarithm.x);
        const float high = probability(scores[2 * i + 1], scale, bias[i / 4][i % 4 * 2 + 1], peak.y, logarithm.y);
        probabilities[i] = round_two(T{}, low, high);
        d_scores[i] = round_two(T{}, low * (products[2 * i] - delta.x), high * (products[2 * i + 1] - delta.y));
      }
      begin_products();
      dv.add(probabilities, stage.second, turn * STEP);
      dk.add(d_scores, stage.first, turn * STEP);
      commit_products();
    }
  }

  void finish(const Rows& rows) {
    float kept[2];
    UNROLLED(h, 2) kept[h] = rows.args.mask(rows.place).load({rows.top + first_row() + 8 * h, rows.has(h)}).nonzero(0);
    rows.store(dk, FIRST_RESULT, {kept[0] * rows.args.scale, kept[1] * rows.args.scale});
    rows.store(dv, SECOND_RESULT, kept);
  }
};

// Brings a crew's tiles of columns into its stages, running on from one matrix to the next.
class Pipeline {
  static constexpr Operand FIRST = Pass::BY_QUERY ? K : Q, SECOND = Pass::BY_QUERY ? V : GRAD;
  const Args& args;
  Stage* const stages;
  const Copier<64, 256> copy;
  const int top;
  const bool leads;  // this warpgroup also brings the mask, or the normalizers
  Index batch;
  const Index end, stride;
  int columns = 0;  // that are left of the matrix
  const T *first, *second;
  const char* third;
  RunOf<Mask> mask = {};  // on its way, for the stage that was filled last

  void start_matrix() {
    const Place place = args.batches.place(batch);
    const int thread = threadIdx.x % 128;
    columns = Pass::BY_QUERY ? args.keys : args.queries;
    first = args.matrix(FIRST, place) + copy.offset(args.step(FIRST));
    second = args.matrix(SECOND, place) + copy.offset(args.step(SECOND));
    if constexpr (Pass::BY_QUERY) third = reinterpret_cast<const char*>(args.mask(place).start + thread * args.mask_step);
    else third = reinterpret_cast<const char*>(args.normalizers + i64(batch) * ((columns + 127) / 128 * 2)) + 16 * thread;
    batch += stride;

    // The pass will load its own rows straight into registers.
    const int row = top + thread / 2;
    if (row >= (Pass::BY_QUERY ? args.queries : args.keys)) return;
    auto prefetch = [&](Operand operand) { prefetch_to_l2(args.matrix(operand, place) + (row * args.step(operand) + thread % 2 * (D / 2))); };
    if (same_type<Pass, KeyGradients>) prefetch(K), prefetch(V);
    else prefetch(Q);
    if (same_type<Pass, QueryGradients>) prefetch(GRAD), prefetch(OUT);
  }

 public:
  Pipeline(const Args& args, Stage* stages, int top, Index batch, Index end, Index stride)
      : args(args), stages(stages), top(top), leads(top % 128 == 0), batch(batch), end(end), stride(stride) {}

  void fill(u32 turn) {
    const int thread = threadIdx.x % 128;
    if (Pass::BY_QUERY && leads && thread < 64) {
      stages[(turn - 1) % STAGES].mask.set(thread, Mask::present ? mask.nonzero(0) : thread < columns + 64);
    }
    if (columns <= 0 && batch < end) start_matrix();
    if (columns > 0) {
      Stage& stage = stages[turn % STAGES];
      copy(&stage.first, first, args.step(FIRST), columns);
      copy(&stage.second, second, args.step(SECOND), columns);
      if (Pass::BY_QUERY && leads && thread < 64) {
        mask = Row<Mask>{(Mask::type*)third, 1}.load({0, thread < columns});
        third += 64 * sizeof(Mask::type) * args.mask_step;
      } else if (!Pass::BY_QUERY && leads && thread < sizeof(Normalizers) / 16) {
        copy_async(reinterpret_cast<uint4*>(&stage.normalizers) + thread, third, true);
        third += sizeof(Normalizers);
      }
      first += 64 * args.step(FIRST), second += 64 * args.step(SECOND), columns -= 64;
    }
    commit_copies();
  }
};

KERNEL(256 * CREWS, 1) attention_strips(const __grid_constant__ Args args) {
  Index group = blockIdx.x;
  const int strip = args.strips.peel(group), part = args.blocks.peel(group);
  // Read from one lane, so that the compiler knows it for the same in all and keeps what follows in uniform registers.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), crew = warpgroup / 2, top = strip * 128 + warpgroup % 2 * 64;
  const int length = Pass::BY_QUERY ? args.queries : args.keys, tiles = ((Pass::BY_QUERY ? args.keys : args.queries) + 63) / 64;
  const T* bias = args.bias + ((i64(group) * args.strips.size * 2 + top / 64) * tiles * BIAS_TILE + threadIdx.x % 128 * 8);
  const Index start = group * args.members + part * CREWS + crew, end = (group + 1) * args.members, stride = args.parts * CREWS;
  Stage* stages = dynamic_shared<Stage[CREWS][STAGES]>()[crew];
  Pipeline pipeline(args, stages, top, start, end, stride);

  await_inputs();
  UNROLLED(i, AHEAD) pipeline.fill(i);
  u32 turn = 0;
  for (Index batch = start; batch < end; batch += stride) {
    const Rows rows{args, batch, args.batches.place(batch), top, length - top};
    Pass pass(rows);
    const T* bias_tile = bias;
    for (int tile = tiles; tile > 0; --tile, ++turn, bias_tile += BIAS_TILE) {
      await_copies<AHEAD - 1>();
      sync_some(1 + crew, 256);
      pipeline.fill(turn + AHEAD);
      pass.visit(stages[turn % STAGES], bias_tile, args.scale);
    }
    await_products();
    pass.finish(rows);
  }
}
