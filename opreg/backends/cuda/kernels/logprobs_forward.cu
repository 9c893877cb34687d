// The softmax of each slice of each token's logits: the label's log-probability, the entropy, the LSE and argmax.
//
// The largest score's term, which is 1, stays out of the sums. Beside it the other terms would be rounded away, and they
// are all that the log-probability of a nearly certain class consists of.

#include "logprobs.cuh"

struct Args {
  Chunk chunk;
  float* stats;  // [4, slices, tokens]
  i64* argmax;   // [slices, tokens]
  i64 classes, ignore_index;
};

KERNEL(THREADS, BLOCKS_PER_SM) logprobs_forward(const __grid_constant__ Args args) {
  const Chunk& chunk = args.chunk;
  RowThreads threads;
  const Slice slice(chunk, threads);
  const i64 label = chunk.labels[slice.token];
  assert((label == args.ignore_index || u64(label) < u64(args.classes)) && "token_logprobs: a label is outside the classes");
  const bool has_label = u64(label - slice.first_class) < u64(slice.width);
  const auto target = slice.logits.load_one({label - slice.first_class, has_label && threadIdx.x == 0});

  // A thread's element i is `offset(i)` columns past its first.
  constexpr int COUNT = VECS_PER_THREAD * VEC;
  auto offset = [](int i) { return i / VEC * RowThreads::SPAN + i % VEC; };
  const int first = threads.index_in_row() * VEC;
  float scores[COUNT], own_max = Max::IDENTITY;
  // NaN is the largest, as in torch.
  UNROLLED(i, COUNT) scores[i] = fminf(chunk.scaling.score(slice.vecs[i / VEC][i % VEC]), infinity());
  if (slice.width < SLICE) UNROLLED(i, COUNT) if (offset(i) >= slice.width - first) scores[i] = -infinity();
  UNROLLED(i, COUNT) own_max = fmaxf(own_max, scores[i]);
  float row_max[1] = {own_max};
  threads.reduce(row_max, Max{});

  // argmax is counted back from the slice's end, so that the first wins.
  int own_offset = SLICE - first;
  if (own_max == row_max[0]) UNROLLED(i, COUNT) if (scores[COUNT - 1 - i] == own_max) own_offset = offset(COUNT - 1 - i);
  const float own_from_end = SLICE - first - own_offset;
  float from_end[1] = {own_from_end};
  threads.reduce(from_end, Max{});
  if (own_from_end == from_end[0]) UNROLLED(i, COUNT) if (offset(i) == own_offset) scores[i] = -infinity();

  float sums[2] = {};  // of the terms, and of each term times its gap
  UNROLLED(i, COUNT) {
    const float gap = fmaxf(scores[i] - row_max[0], VANISHING), term = fast_exp2(gap * LOG2E);
    sums[0] += term, sums[1] = fmaf(term, gap, sums[1]);
  }
  threads.reduce(sums);
  if (threadIdx.x > 0) return;

  const float log_sum = log1pf(sums[0]) + 0.f * row_max[0];  // NaN if a score is NaN or +inf
  const i64 at = slice.index * chunk.tokens + slice.token, plane = gridDim.x;
  args.stats[LOGPROB * plane + at] = has_label ? chunk.scaling.score(target[0]) - row_max[0] - log_sum : -infinity();
  args.stats[ENTROPY * plane + at] = log_sum - sums[1] / (1 + sums[0]);
  args.stats[LOG_SUM * plane + at] = log_sum;
  args.stats[ROW_MAX * plane + at] = row_max[0];
  args.argmax[at] = slice.first_class + (SLICE - int(from_end[0])) % SLICE;
}
