// A pass of packed attention's backward, on Hopper's wgmma. The passes need no atomics, so gradients repeat bit for bit.
//
// A consumer warpgroup keeps 64 *rows* of a pair of operands, and steps through the other pair's *columns*:
//
//     scores = rows.first · columns.firstᵀ      p = the softmax's weights, from the forward's row_stats
//     dp = rows.second · columns.secondᵀ        d_scores = p · (dp - delta)
//     d_first += d_scores · columns.first       d_second += p · columns.second
//
// For dq the rows are q and the incoming gradient, and the columns k and v. With BY_KEY they change places, for dk and
// dv. The host then swaps the boundaries of queries and keys too, so that the forward's tiles and masks still serve.
//
// Constants: BY_KEY; D_FIRST and D_SECOND, the gradients to compute, since at 256 channels only one fits the registers;
// SHARED_BYTES; those of varlen_consumer.cuh.

#include "online_softmax.cuh"
#include "packed_backward_producer.cuh"
#include "varlen_consumer.cuh"

static_assert(sizeof(BackwardMemory) <= SHARED_BYTES);

class Consumer {
  static constexpr int FIRST_STEPS = ceil_div(HEAD_DIM, 16), SECOND_STEPS = ceil_div(HEAD_DIM_V, 16), COUNT = BLOCK_N / 2;
  const Args& args;
  BackwardMemory& memory;
  const Queues queues;
  const ScoreScale scale;
  const int warp, lane = threadIdx.x % 32;
  u32 q_position = 0, kv_position = 0;

  RowRecord own[2];  // of this thread's two rows, in the pass for dq
  float d_first[D / 2], d_second[D / 2];

  int row(int h) const { return 16 * warp + lane / 4 + 8 * h; }
  i64 record_index(const RowTile& tile, int h) const { return (tile.first_query + tile.token(row(h))) * args.heads + tile.head(row(h)); }

  // The record of the query that an accumulator's element i belongs to.
  const RowRecord& record(int i) const { return BY_KEY ? memory.records_at(kv_position)[i / 4 * 8 + first_column() + i % 2] : own[i / 2 % 2]; }

  // Whether one key has all the weight, as for a sequence's first query, to within the rounding of the forward's
  // exponents. dp - delta is then 0, but as a difference of two sums it would be that rounding.
  static bool has_one_key(float row_max, float log_sum) {
    return !Sinks::present && fabsf(log_sum) <= 0x1p-21f * fminf(fabsf(row_max) + 1.f, LARGEST_FUSED_MAX);
  }

  void load_row_stats(const RowTile& tile) {
    UNROLLED(h, 2) {
      const float* stats = args.row_stats + record_index(tile, h);
      float row_max = 0.f, log_sum = infinity();
      if (tile.has(row(h))) row_max = stats[0], log_sum = stats[args.tokens * args.heads];
      const float offset = fabsf(row_max) > LARGEST_FUSED_MAX ? row_max : 0.f;
      own[h] = {(row_max - offset) * LOG2E + log_sum, 0.f, offset, has_one_key(row_max, log_sum)};
    }
  }

  // delta = grad · (out + remainder), from the stages that hold this consumer's rows of those two.
  void compute_delta(QueryTile& grad) {
#pragma unroll 1
    for (int i = 0; i < 2 * CONSUMERS; ++i) {
      KeyTile& result = queues.kv.wait(kv_position);
      if (i / 2 == warp / 4) UNROLLED(step, SECOND_STEPS) {
        Vec<T, 8> a, b;
        ldmatrix<false>(a.words, &grad.at(16 * warp + lane % 16, 2 * step + lane / 16));
        ldmatrix<false>(b.words, &result.at(16 * (warp % 4) + lane % 16, 2 * step + lane / 16));
        UNROLLED(e, 8) own[e / 2 % 2].delta = fmaf(a[e], b[e], own[e / 2 % 2].delta);
      }
      __syncwarp();
      queues.kv.release(kv_position++);
    }
    UNROLLED(h, 2) own[h].delta = quad_sum(own[h].delta);
  }

  void store_records(const RowTile& tile) const {
    UNROLLED(h, 2) if (tile.has(row(h)) && lane % 4 == 0) {
      args.records[record_index(tile, h)] = own[h];
      const float sink = args.sinks.number(tile.head(row(h)), 0.f) - own[h].offset;
      if (Sinks::present) args.sink_terms[record_index(tile, h)] = -own[h].delta * fast_exp2(fmaf(sink, LOG2E, -own[h].shift));
    }
  }

  // Whether any of the queries in this warp's part of a step is special.
  bool has_special_query() const {
    bool any = !BY_KEY && (own[0].is_special() || own[1].is_special());
    if (BY_KEY) UNROLLED(i, BLOCK_N / 32) any |= memory.records_at(kv_position)[32 * i + lane].is_special();
    return __any_sync(~0u, any);
  }

  // Starts the GEMM of one operand of the rows, 0 or 1, and the same one of the columns.
  template <int STEPS> void multiply(float (&product)[COUNT], int operand) {
    const KeyTile& columns = queues.kv.wait(kv_position + operand);
    multiply_transposed<STEPS>(product, queues.q[q_position + operand], warp / 4 * 64, columns);
  }

  void step(const KeyMask& mask, int column0, bool is_last) {
    float scores[COUNT], dp[COUNT], p[COUNT];
    u32 weights[COUNT / 2], d_scores[COUNT / 2];
    multiply<FIRST_STEPS>(scores, 0);
    if (D_FIRST) multiply<SECOND_STEPS>(dp, 1);
    const bool is_special = CAPPED || has_special_query();  // a cap's slope would leave no registers for two paths
    wgmma_wait<D_FIRST>();
    fence_operand(scores);
    scale.cap(scores);
    mask.apply(scores, column0);
    float factor = scale.unit * LOG2E;
    UNROLLED(i, COUNT) p[i] = scores[i];
    if (is_special) {
      // A score is rounded as the forward rounded its maximum, so their difference is right even if they are huge.
      UNROLLED(i, COUNT) p[i] = p[i] * scale.unit - record(i).offset;
      factor = LOG2E;
    }
    UNROLLED(i, COUNT) p[i] = fast_exp2(fmaf(p[i], factor, -record(i).shift));
    if (D_SECOND) round_pairs<T>(weights, p);
    if (CAPPED) UNROLLED(i, COUNT) p[i] *= fmaxf(fmaf(-scores[i], scores[i], 1.f), 0.f);  // tanh's slope, or 0 if masked
    if (D_FIRST && is_special) UNROLLED(i, COUNT) p[i] *= !record(i).is_flat;
    fence_operand(p);

    // As in the forward, a wait for a stage keeps ptxas from moving the next `wgmma_wait` above the exponentials.
    const KeyTile& second_columns = queues.kv.wait(kv_position + 1);
    if (D_SECOND) accumulate(d_second, weights, second_columns);
    if constexpr (D_FIRST) {
      wgmma_wait<D_SECOND>();
      fence_operand(dp);
      UNROLLED(i, COUNT) dp[i] = p[i] * (dp[i] - record(i).delta);
      round_pairs<T>(d_scores, dp);
      accumulate(d_first, d_scores, queues.kv[kv_position]);
    }
    if (is_last) UNROLLED(i, ROW_OPERANDS) queues.q.release(q_position++);
    wgmma_wait();
    if (D_FIRST) fence_operand(d_first);
    if (D_SECOND) fence_operand(d_second);
    queues.kv.release(kv_position++), queues.kv.release(kv_position++);
  }

  void process(const RowTile& tile, int steps) {
    UNROLLED(i, D / 2) d_first[i] = d_second[i] = 0.f;
    if (!BY_KEY) load_row_stats(tile);
    if (steps > 0) {
      const KeyMask mask(args.batch, tile, row(0));
      UNROLLED(i, ROW_OPERANDS) queues.q.wait(q_position + i);
      if (!BY_KEY) compute_delta(queues.q[q_position + 1]);
#pragma unroll 1
      for (int left = steps; left > 0; --left) step(mask, first_column_of(tile, steps, left), left == 1);
    }
    const RowTile copy = tile;
    StoreTile& scratch = memory.scratch[warp];
    if (!BY_KEY) store_records(copy);
    if (D_FIRST) store_rows<HEAD_DIM>(scratch, args.d_first, copy, warp, [&](int i) { return d_first[i] * args.scoring.scale; });
    if (D_SECOND) store_rows<HEAD_DIM_V>(scratch, args.d_second, copy, warp, [&](int i) { return d_second[i]; });
  }

 public:
  Consumer(const Args& args, BackwardMemory& memory, int warp) : args(args), memory(memory), queues(memory), scale(args.scoring), warp(warp) {}

  void run() {
    consume_tiles(queues, [&](const RowTile& tile, int steps) { process(tile, steps); });
  }
};

KERNEL(THREADS, 1) packed_backward(const __grid_constant__ Args args) {
  BackwardMemory& memory = dynamic_shared<BackwardMemory>();
  specialize_warps(memory, [&](int warp) { Consumer(args, memory, warp).run(); }, [&](int warp) { BackwardProducer(args, memory, warp).run(); });
}
