// A linear layer for up to 16 tokens, with its fused steps. It takes as long as reading the weight once.
//
// A block owns GROUPS groups of 8 rows of the weight, and its warps divide K. Each thread loads 16 bytes of a row
// straight into the registers of mma.sync's B operand, with no shared memory between. That permutes K, which does no
// harm because x, the A operand, is loaded in the same order.
//
// Constants: T; WARPS; GROUPS; UNROLL, a thread's loads in flight for each group; TOKEN_GROUPS, of 8 tokens each; PARTS;
// GATED and Gate; BLOCKS_PER_SM; PREFETCH, to bring the first loads into the L2 while the previous kernel ends.

constexpr bool EXACT = false;
#include "accumulator.cuh"
#include "activations.cuh"
#include "vectors.cuh"

constexpr int THREADS = 32 * WARPS, TOKENS = 8 * TOKEN_GROUPS, ROWS = 8 * GROUPS;
constexpr int COLUMNS = GATED ? ROWS / 2 : ROWS;  // of the result. With a gate, the second half of the rows is up's
constexpr int WARP_K = 32 * UNROLL, BLOCK_K = WARPS * WARP_K;
constexpr int RESULTS = (TOKENS * COLUMNS + THREADS - 1) / THREADS;  // that a thread finishes

struct Part {
  const T* weight;
  Vector<OperandType<T, true>> bias;  // may be null
  i64 row_stride, first_row, rows;
  i64 first_block, first_column;

  // Past the end it gives the last row, whose results nobody stores.
  const T* row(i64 index) const { return weight + (first_row + min(index, rows - 1)) * row_stride; }
  Vec<T, 1> bias_of(i64 index) const { return load<1, false>(bias.data, first_row + index, bias.stride, bias.data && index < rows); }
};

struct Args {
  const T* x;
  const T* residual;  // may be null
  T* y;
  Part parts[PARTS];
  i64 tokens, k, columns, x_stride, residual_strides[2];
};

// One element of the result. What is added to it is loaded at the start, so that the end does not wait for memory.
struct Result {
  T* address;  // null if there is no such element
  Vec<T, 1> bias, up_bias, residual;

  static Result of(const Args& args, const Part& part, int token, i64 row) {
    const i64 column = part.first_column + row;
    const bool exists = token < args.tokens && row < part.rows;
    const T* residuals = args.residual + token * args.residual_strides[0];
    return {
        exists ? args.y + token * args.columns + column : nullptr, part.bias_of(row), GATED ? args.parts[GATED].bias_of(row) : Vec<T, 1>{},
        load<1, false>(residuals, column, args.residual_strides[1], args.residual && exists)};
  }

  void finish(float sum, float up_sum) const {
    float value[] = {round_to<T>(sum + bias[0])};
    if (GATED) value[0] = round_to<T>(round_to<T>(Gate::value(value[0])) * round_to<T>(up_sum + up_bias[0]));
    value[0] += residual[0];
    store<true>(address, 0, 1, rounded<T>(value));
  }
};

KERNEL(THREADS, BLOCKS_PER_SM) linear_rows(const __grid_constant__ Args args) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int index = 0;
  if (!GATED) UNROLLED(i, PARTS - 1) index += blockIdx.x >= args.parts[i + 1].first_block;
  const Part &part = args.parts[index], &up = args.parts[GATED];
  const i64 row0 = (blockIdx.x - part.first_block) * COLUMNS;
  const int first = warp * WARP_K + lane % 4 * 8, length = args.k - first;  // this thread's share of a row starts at `first`
  const T *rows[GROUPS], *tokens[TOKEN_GROUPS];
  UNROLLED(g, GROUPS) rows[g] = (8 * g < COLUMNS ? part : up).row(row0 + 8 * g % COLUMNS + lane / 4) + first;
  UNROLLED(h, TOKEN_GROUPS) tokens[h] = args.x + (8 * h + lane / 4) * args.x_stride + first;
  if (PREFETCH && lane % 4 == 0) UNROLLED(g, GROUPS) UNROLLED(u, UNROLL / 2) if (64 * u < length) prefetch_to_l2(rows[g] + 64 * u);
  pdl_wait(rows[0], rows[GROUPS - 1], tokens[0]);

  Vec<T, 8> weights[UNROLL][GROUPS];
  auto load_weights = [&](int k0) {
    UNROLLED(u, UNROLL) UNROLLED(g, GROUPS) {
      weights[u][g] = {};
      load_once_if(k0 + 32 * u < length, rows[g] + k0 + 32 * u, weights[u][g].words);
    }
  };
  load_weights(0);
  __syncwarp();  // or the compiler would put the work below before those loads
  Result results[RESULTS];
  UNROLLED(r, RESULTS) {
    const u32 i = r * THREADS + threadIdx.x;
    results[r] = Result::of(args, part, i / COLUMNS, row0 + i % COLUMNS);
  }

  float sums[GROUPS][4] = {};
#pragma unroll 1
  for (int k0 = 0;;) {
    Vec<T, 8> x[UNROLL][2] = {};
    UNROLLED(u, UNROLL) UNROLLED(h, TOKEN_GROUPS) {
      x[u][h] = load<8, true>(tokens[h] + k0, 32 * u, 1, k0 + 32 * u < length && 8 * h + lane / 4 < args.tokens);
    }
    __syncwarp();  // or the compiler would sink the loads to their uses, and they would wait for one another
    UNROLLED(u, UNROLL) UNROLLED(i, 2) {
      const u32 a[] = {x[u][0].words[2 * i], x[u][1].words[2 * i], x[u][0].words[2 * i + 1], x[u][1].words[2 * i + 1]};
      UNROLLED(g, GROUPS) mma_sync(T{}, sums[g], a, weights[u][g].words[2 * i], weights[u][g].words[2 * i + 1]);
    }
    k0 += BLOCK_K;
    if (k0 >= args.k) break;
    load_weights(k0);
  }

  auto& partials = shared<float[WARPS][TOKENS][ROWS]>();
  UNROLLED(g, GROUPS) UNROLLED(i, 2 * TOKEN_GROUPS) partials[warp][lane / 4 + i / 2 * 8][8 * g + first_column() + i % 2] = sums[g][i];
  __syncthreads();
  UNROLLED(r, RESULTS) if (results[r].address) {
    const u32 i = r * THREADS + threadIdx.x;
    float totals[2] = {};
    UNROLLED(w, WARPS) UNROLLED(is_up, 1 + GATED) totals[is_up] += partials[w][i / COLUMNS][is_up * COLUMNS + i % COLUMNS];
    results[r].finish(totals[0], totals[1]);
  }
}
