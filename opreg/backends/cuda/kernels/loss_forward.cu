// Each row's cross-entropy, from one read of its logits. Each thread keeps an online softmax of its own, so the threads
// synchronise only at the end.
//
// The label's term stays out of the sum. If it is nearly all of the softmax, the other terms would be rounded away beside
// it, and they are all that the loss consists of.
//
// Constants: TRAINING, to store row_stats; MEAN, to store the labels' weights; and those of loss.cuh and row_threads.cuh.

#include "loss.cuh"
#include "row_threads.cuh"

struct Args {
  float* losses;  // for a mean, the labels' weights follow at `weights_offset`
  i64 weights_offset;
  Tensors<OPERANDS> tensors;
  Options options;
};

// If the scores are the logits themselves, a thread finds the maximum of its whole tile first. That takes one
// instruction for a pair of half-precision logits, and one rescaling for the tile.
constexpr bool TILE_MAX = !CAPPED && !SCALED;

// The running maximum and sum of one thread's scores. The maximum stays finite, so that -inf gives 0 and not NaN.
struct OnlineSoftmax {
  float row_max = Max::IDENTITY, sum = 0.f;
  // Smoothing needs the scores' mean distance from the maximum. A plain sum of large scores would round that away.
  float gaps = 0.f, weight = 0.f;

  void rescale(float new_max) {
    if (weight != 0.f) gaps = fmaf(weight, new_max - row_max, gaps);
    sum *= exp_shifted(row_max, new_max), row_max = new_max;
  }

  // Adds the logits of the classes from `first` on. If MAX_IS_KNOWN, none is above `row_max`.
  template <bool MAX_IS_KNOWN, int COUNT> void update(const Vec<T, COUNT>& logits, i64 first, i64 label, const Options& options) {
    float scores[COUNT], new_max = row_max;
    UNROLLED(i, COUNT) new_max = fmaxf(new_max, scores[i] = options.scaling.score(logits[i]));
    if constexpr (!MAX_IS_KNOWN) rescale(new_max);
    if (SMOOTHED) UNROLLED(i, COUNT) {
      const float own = options.smoothing_weight(first + i);
      gaps = fmaf(own, row_max - scores[i], gaps), weight += own;
    }
    if (const u64 target = label - first; target < COUNT) {
      UNROLLED(i, COUNT) scores[i] = i == int(target) ? -infinity() : scores[i];
    }
    UNROLLED(i, COUNT) sum += exp_shifted(scores[i], row_max);
  }
};

KERNEL(THREADS, BLOCKS_PER_SM) loss_forward(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  const Options& options = args.options;
  const i64 row = RowThreads::cluster_index() * ROWS_PER_BLOCK + threadIdx.y;
  const Coord coord = tensors.coord(row);
  const auto logits = tensors.row<Logits>(LOGITS, coord);
  const auto labels = tensors.row<Labels>(LABELS, coord);
  const Segments segments(logits.start, row < tensors.rows ? tensors.width : 0);
  RowThreads threads;
  const bool is_leader = threads.index_in_row() == 0 && row < tensors.rows;

  pdl_wait_rows(logits, labels);
  const i64 label = row < tensors.rows ? *labels.start : options.ignore_index;
  constexpr int EDGE_ITERATIONS = (Segments<i64>::MAX_EDGE + THREADS_PER_ROW - 1) / THREADS_PER_ROW;
  Vec<T, 1> edge[EDGE_ITERATIONS + 1];
  auto edge_at = [&](int i) { return segments.edge(i * CLUSTER * THREADS_PER_ROW + threads.index_in_row()); };
  UNROLLED(i, EDGE_ITERATIONS) edge[i] = logits.load_one(edge_at(i));

  OnlineSoftmax partial;
  VecOf<Logits> vecs[VECS_PER_THREAD];
  auto load = [&] {
    threads.each([&](int u, Column at) { vecs[u] = segments.body_of(logits).load(at); });
    if constexpr (TILE_MAX) {
      auto largest = rounded<T>({-infinity(), -infinity()});
      threads.each([&](int u, Column at) {
        if (at.in_bounds) for (const u32 word : vecs[u].words) largest.words[0] = max_bits(T{}, largest.words[0], word);
      });
      partial.rescale(fmaxf(partial.row_max, fmaxf(largest[0], largest[1])));
    }
  };
  threads.begin(segments.body, load);
  threads.pass(load, [&](int u, Column at) {
    if (at.in_bounds) partial.update<TILE_MAX>(vecs[u], segments.head + at.index, label, options);
  });
  UNROLLED(i, EDGE_ITERATIONS) if (edge_at(i).in_bounds) partial.update<false>(edge[i], edge_at(i).index, label, options);

  const bool counted = label != options.ignore_index, is_class = u64(label) < u64(segments.width);
  assert((!counted || is_class) && "cross_entropy: a label is outside the classes");
  const auto target = logits.load_one({label, is_leader && is_class});
  const float label_weight = is_leader && is_class ? options.class_weight.number(label, 1.f) : 0.f;
  float row_max[1] = {partial.row_max};
  threads.reduce(row_max, Max{});
  partial.rescale(row_max[0]);
  float sums[SMOOTHED ? 3 : 1] = {partial.sum};
  if (SMOOTHED) sums[SMOOTHED] = partial.gaps, sums[2 * SMOOTHED] = partial.weight;
  threads.reduce(sums);
  if (!is_leader) return;

  const float gap = is_class ? options.scaling.score(target[0]) - row_max[0] : -infinity(), term = expf(gap);
  const float log_sum = log1pf(sums[0] + (term - 1)), lse = row_max[0] + log_sum;
  // The weights of the target's two parts: the label alone, and all classes by their probabilities.
  const float on_label = (1 - options.smoothing) * label_weight, uniform = options.smoothing / segments.width;
  float loss = on_label * (log_sum - gap), on_all = 0.f;
  if (SMOOTHED) on_all = uniform * sums[2 * SMOOTHED], loss += on_all * log_sum + uniform * sums[SMOOTHED];
  if (options.z_loss != 0.f) on_all += 2 * options.z_loss * lse, loss += options.z_loss * lse * lse;
  const Index offset = tensors.offset(ROW_STATS, coord);
  args.losses[offset] = counted ? loss : 0.f;
  if (MEAN) args.losses[args.weights_offset + offset] = counted ? label_weight : 0.f;
  if (!TRAINING) return;
  float* row_stats = static_cast<float*>(tensors.data[ROW_STATS]) + offset;
  row_stats[ROW_MAX * tensors.rows] = row_max[0], row_stats[LOG_SUM * tensors.rows] = log_sum;
  row_stats[MASS * tensors.rows] = on_label + on_all;
  row_stats[LABEL_SLOPE * tensors.rows] = (on_all * term - on_label * sums[0]) / (sums[0] + term) - uniform * label_weight;
}
