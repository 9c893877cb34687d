// Attention's forward, and its passes for dq and for dk and dv.
//
// A block keeps one strip of 128 rows of the bias, which so stays in its L1, and goes through the matrices that share
// it. A row is a query, and keys stream past; for dk and dv it is the other way round. The block has CREWS of two
// warpgroups, and each crew works on a matrix of its own, which two copying warps bring to it.
//
// Constants: Pass; CREWS; STAGES; STEP, the columns that the backward takes at a time; SHARED_BYTES; those of attention.cuh.

#include "attention.cuh"

struct Args : Call {
  Divider strips, blocks;  // of a group: blocks that run side by side read the same matrices, and meet in the L2
  float scale;
};

struct Stage {
  Tile first, second;  // k and v, or q and the gradient; or one operand's rows, for the crew's two warpgroups
  union {
    MaskTile mask;
    Normalizers normalizers;
  };
};
using Stages = Ring<Stage, STAGES>;
static_assert(sizeof(Stages[CREWS]) <= SHARED_BYTES);

// One matrix, as one warpgroup sees it.
struct Rows {
  const Args& args;
  Stages::Cursor& cursor;
  Index batch;
  Place place;
  int top, count;  // `count` rows from `top` on exist

  T* of(Operand operand) const { return args.matrix(operand, place) + top * args.step(operand); }
  // The rows of the next operand in the pass's `held`.
  void load(Held& held) const {
    const Stage& stage = cursor.when_full();
    held.load(top % 128 ? stage.second : stage.first);
    cursor.release(cursor.advance());
  }
  void store(Sums& sums, Operand operand, const float (&factors)[2]) const { sums.store(of(operand), args.step(operand), count, factors); }
  float* statistic(int line, int h) const {
    return args.matrix<float>(STATISTICS, place) + (line * args.step(STATISTICS) + top + first_row() + 8 * h);
  }
  bool has(int h) const { return first_row() + 8 * h < count; }
};

// A running maximum would cost a fifth of the time. Instead terms are taken below a guess at it, 0 at first, and the
// guess is corrected only when a row's total leaves the range in which T holds the terms well.
struct Forward {
  static constexpr bool BY_QUERY = true;
  static constexpr int HELD = 1;
  static Operand held(int) { return Q; }
  static constexpr float LEAST = same_type<T, half> ? 0x1p-4f : 0x1p-30f, MOST = same_type<T, half> ? 0x1p15f : 0x1p30f;
  Held q;
  Sums out;
  float peak[2] = {}, shift[2] = {}, total[2] = {};

  Forward(const Rows& rows) { rows.load(q); }

  void visit(const Stage& stage, const T* bias_tile, float scale, const Ones& ones) {
    BiasRun bias[4];
    float scores[32];
    load_bias(bias, bias_tile, 0);
    begin_products();
    q.times(stage.first, 0, scores);
    stage.mask.add_to(scores, ones, 0);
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
      load_bias(bias, bias_tile, 0);  // again, so that it need not stay in registers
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

// A score's gradient is its probability times (grad · v - delta), where delta is grad · out. But out was rounded,
// and where the values have much in common, that error can outgrow the gradient. A row's gradients should add up to 0,
// so their `excess` is delta's error. It corrects dq at the end, and delta for the passes that follow.
struct QueryGradients {
  static constexpr bool BY_QUERY = true;
  static constexpr int HELD = 3;
  static Operand held(int i) { return i == 0 ? Q : i == 1 ? GRAD : OUT; }
  Held q, grad;
  Sums dq, mean_key;
  float peak[2], logarithm[2], delta[2] = {}, excess[2] = {};

  QueryGradients(const Rows& rows) {
    Held out;
    rows.load(q), rows.load(grad), rows.load(out);
    UNROLLED(h, 2) {
      peak[h] = rows.has(h) ? *rows.statistic(0, h) : 0.f;
      logarithm[h] = rows.has(h) ? *rows.statistic(1, h) : infinity();
    }
    UNROLLED(i, D / 4) UNROLLED(e, 2) delta[i % 2] = fmaf(Run<T, 2>{out.words[i]}[e], Run<T, 2>{grad.words[i]}[e], delta[i % 2]);
    UNROLLED(h, 2) delta[h] = row_sum(delta[h]);
  }

  void visit(const Stage& stage, const T* bias_tile, float scale, const Ones& ones) {
    UNROLLED(turn, 64 / STEP) {
      BiasRun bias[STEP / 16];
      float scores[STEP / 2], products[STEP / 2];
      load_bias(bias, bias_tile, turn * STEP);
      begin_products();
      q.times(stage.first, turn * STEP, scores);
      stage.mask.add_to(scores, ones, turn * STEP);
      grad.times(stage.second, turn * STEP, products);
      commit_products();
      await_products();
      settled(scores), settled(products);

      u32 probabilities[STEP / 4], d_scores[STEP / 4];
      UNROLLED(i, STEP / 4) {
        const int h = i % 2;
        float p[2], d[2];
        UNROLLED(e, 2) {
          p[e] = probability(scores[2 * i + e], scale, bias[i / 4][i % 4 * 2 + e], peak[h], logarithm[h]);
          d[e] = p[e] * (products[2 * i + e] - delta[h]), excess[h] += d[e];
        }
        probabilities[i] = round_two(T{}, p[0], p[1]), d_scores[i] = round_two(T{}, d[0], d[1]);
      }
      begin_products();
      dq.add(d_scores, stage.first, turn * STEP);
      mean_key.add(probabilities, stage.first, turn * STEP);
      commit_products();
    }
  }

  void finish(const Rows& rows) {
    Normalizers& kept = rows.args.normalizers[(i64(rows.batch) * rows.args.strips.size * 128 + rows.top) / 64];
    UNROLLED(h, 2) {
      const int row = first_row() + 8 * h;
      excess[h] = row_sum(excess[h]);
      if (first_column() == 0) kept.peak[row] = peak[h], kept.logarithm[row] = logarithm[h], kept.delta[row] = delta[h] + excess[h];
    }
    settled(dq.at), settled(mean_key.at);
    UNROLLED(i, D / 2) dq.at[i] = fmaf(-excess[i / 2 % 2], mean_key.at[i], dq.at[i]);
    rows.store(dq, FIRST_RESULT, {rows.args.scale, rows.args.scale});
  }
};

// Here a masked key is a row. It is worked out like any other, and then stored as zeros.
struct KeyGradients {
  static constexpr bool BY_QUERY = false;
  static constexpr int HELD = 2;
  static Operand held(int i) { return i == 0 ? K : V; }
  Held k, v;
  Sums dk, dv;

  KeyGradients(const Rows& rows) { rows.load(k), rows.load(v); }

  void visit(const Stage& stage, const T* bias_tile, float scale, const Ones& ones) {
    UNROLLED(turn, 64 / STEP) {
      BiasRun bias[STEP / 16];
      float scores[STEP / 2], products[STEP / 2];
      load_bias(bias, bias_tile, turn * STEP);
      await_products();  // there are no registers for two turns at once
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

// One block's share of the work.
struct Share {
  int top, rows, columns;
  Index group, start, end, stride;

  Share(const Args& args, int crew) {
    group = blockIdx.x;
    top = args.strips.peel(group) * 128;
    const int part = args.blocks.peel(group);
    rows = Pass::BY_QUERY ? args.queries : args.keys, columns = Pass::BY_QUERY ? args.keys : args.queries;
    start = group * args.members + part * CREWS + crew, end = (group + 1) * args.members, stride = args.parts * CREWS;
  }
};

// A crew's first copying warp fills each stage's first tile, and its SECOND one the rest.
template <bool SECOND> void copy(const Args& args, const Share& share, Stages::Cursor cursor) {
  constexpr Operand STREAMED = Pass::BY_QUERY ? (SECOND ? V : K) : (SECOND ? GRAD : Q);
  auto filled = [&] {
    cursor.filled().arrive_after_copies();
    if (SECOND) cursor.filled().arrive();  // for its plain stores
    cursor.advance();
  };
  for (Index batch = share.start; batch < share.end; batch += share.stride) {
    const Place place = args.batches.place(batch);
    UNROLLED(i, Pass::HELD) {
      const int top = share.top + 64 * SECOND;
      const Index step = args.step(Pass::held(i));
      Stage& stage = cursor.when_empty();
      (SECOND ? stage.second : stage.first).fetch(args.matrix(Pass::held(i), place) + top * step, step, share.rows - top);
      filled();
    }
    const T* streamed = args.matrix(STREAMED, place);
    for (int left = 0; left < share.columns; left += 64) {
      const MaskTile::Loaded mask(args.mask(place), left, SECOND && Pass::BY_QUERY ? share.columns - left : 0);
      Stage& stage = cursor.when_empty();
      (SECOND ? stage.second : stage.first).fetch(streamed + left * args.step(STREAMED), args.step(STREAMED), share.columns - left);
      if (SECOND && Pass::BY_QUERY) stage.mask.set(mask);
      if (SECOND && !Pass::BY_QUERY) fetch(stage.normalizers, args.normalizers[i64(batch) * ((share.columns + 127) / 128 * 2) + left / 64]);
      filled();
    }
  }
  finish_copies();
}

inline void compute(const Args& args, const Share& share, Stages::Cursor cursor, int top) {
  const int tiles = (share.columns + 63) / 64;
  const T* bias = args.bias + ((i64(share.group) * args.strips.size * 2 + top / 64) * tiles * BIAS_TILE + threadIdx.x % 128 * 8);
  const Ones ones;
  for (Index batch = share.start; batch < share.end; batch += share.stride) {
    const Rows rows{args, cursor, batch, args.batches.place(batch), top, share.rows - top};
    Pass pass(rows);
    int before = 0;
    for (int tile = 0; tile < tiles; ++tile) {
      pass.visit(cursor.when_full(), bias + tile * BIAS_TILE, args.scale, ones);
      if (tile > 0) cursor.release(before);  // its last product ran on into this turn
      before = cursor.advance();
    }
    await_products();
    cursor.release(before);
    pass.finish(rows);
  }
}

KERNEL(256 * CREWS + 128, 1) attention_strips(const __grid_constant__ Args args) {
  Stages* rings = dynamic_shared<Stages[CREWS]>();
  UNROLLED(crew, CREWS) rings[crew].open(threadIdx.x, 3 * 32, 8);
  __syncthreads();
  await_inputs();
  const int warp = warp_number();
  if (warp < 8 * CREWS) {
    if constexpr (CREWS == 2) claim_registers<COMPUTING_REGISTERS>();
    const Share share(args, warp / 8);
    compute(args, share, {rings[warp / 8]}, share.top + warp / 4 % 2 * 64);
  } else {
    if constexpr (CREWS == 2) release_registers<COPYING_REGISTERS>();
    const int crew = warp % 4 / 2;
    if (crew < CREWS && warp % 2) copy<true>(args, Share(args, crew), {rings[crew]});
    else if (crew < CREWS) copy<false>(args, Share(args, crew), {rings[crew]});
  }
}
