// Draws a token from each row of logits, without a sort. A cluster of CLUSTER blocks takes one row.
//
// One pass finds the maxima, which is all that a greedy row needs. If the filters keep few tokens, a second pass lists
// them and reads almost nothing else. Otherwise a radix select finds the lowest kept logit. Masses are integers, so the
// token depends neither on the way taken, nor on the cluster's size, nor on the order of the atomics.
#include "sample_histogram.cuh"
#include "sample_shortlist.cuh"
#include "vectors.cuh"

// A number for each row, or `value` for all of them.
template <class S, class V> struct Option {
  Vector<S> rows;
  V value;

  V operator[](int row) const {
    if constexpr (!S::present) return value;
    else if constexpr (same_type<V, float>) return rows.number(row, value);
    else return rows.index(row);
  }
};

struct Args {
  const T* logits;
  i64* tokens;
  i64 width, row_stride, step;
  Vector<Uniform> uniform;
  Option<Temperature, float> temperature;
  Option<TopK, i64> top_k;
  Option<TopP, float> top_p;
  Option<MinP, float> min_p;
  float unit;
};

struct Shared {
  Cluster::Shared cluster;
  Shortlist::Shared shortlist;
  Histogram::Shared histogram;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// From 0 to 1, and 0 for NaN.
inline float fraction(float value) { return fminf(fmaxf(value, 0.f), 1.f); }

// The index of the first largest logit, or 0 if there is none but -inf and NaN.
inline int first_largest(Cluster& cluster, const LogitRow& row, float thread_maximum) {
  struct alignas(8) Best { int key, index; };
  const int key = warp_max(key_of(thread_maximum));
  int index = key == key_of(-infinity()) ? 0 : row.width;
  if (index > 0) row.each(logit_of(key), [&](float, int at) { index = min(index, at); });
  const Best best = cluster.fold_warps(Best{key, warp_min(index)}, Best{key_of(-infinity()), 0}, [](Best a, Best b) {
    return a.key > b.key || (a.key == b.key && a.index < b.index) ? a : b;
  });
  return warp_min(best.key == warp_max(best.key) ? best.index : row.width);
}

// The mass of the logits of at least `floor`.
inline u64 total_mass(Cluster& cluster, const LogitRow& row, float floor, const Masses& mass_of) {
  u64 sum = 0;
  row.each_vector(floor, [&](const Vec<T, VEC>& logits, int) { UNROLLED(i, VEC) sum += mass_of(logits[i], floor); });
  return warp_sum(cluster.fold_warps(warp_sum(sum), u64(0), [](u64 a, u64 b) { return a + b; }));
}

KERNEL(THREADS, 1024 / THREADS) sample(const __grid_constant__ Args args) {
  Shared& memory = dynamic_shared<Shared>();
  Cluster cluster(memory.cluster);
  const int index = blockIdx.x / CLUSTER;
  LogitRow row(args.logits + index * args.row_stride, args.width, args.step, cluster.rank);
  Histogram histogram(memory.histogram, cluster, row);
  GroupMaxima::prepare(cluster);
  Shortlist::prepare(memory.shortlist);
  cluster.start();
  pdl_wait(row.data);

  const float temperature = args.temperature[index], any_top_p = args.top_p[index], min_p = args.min_p[index];
  const float any_uniform = args.uniform.number(index, 0.f);
  const i64 top_k = args.top_k[index];
  const float thread_maximum = row.scan();
  auto finish = [&](int token) {
    if (cluster.rank == 0 && threadIdx.x == 0) args.tokens[index] = token;
  };
  if (!(temperature > 0)) return finish(first_largest(cluster, row, thread_maximum));
  const GroupMaxima maxima(cluster, thread_maximum);
  const float highest = logit_of(maxima.highest);
  if (highest == -infinity()) return finish(0);

  // Within this range a temperature and its reciprocal are both normal floats.
  const Masses mass_of = {highest, fminf(fmaxf(temperature, 0x1p-126f), 0x1p126f), args.unit};
  const float top_p = fraction(any_top_p), uniform = fraction(any_uniform);
  const bool has_top_k = top_k > 0 && top_k < row.width, has_top_p = any_top_p < 1;
  const u64 least_mass = min_p > 0 ? u64(ceil(double(u64(args.unit)) * fraction(min_p))) : 0;
  // The most mass that may lie above a token that top-p keeps.
  auto most_above_of = [&](u64 total) { return min(max(u64(ceil(double(total) * top_p)), u64(1)), total) - 1; };

  // Tokens below `floor` no longer matter. Those that min-p drops do, until top-p's total has counted them.
  float floor = mass_of.floor(has_top_p ? 0 : least_mass);
  u64 most_above = 0;
  auto count_total = [&] {
    const u64 total = total_mass(cluster, row, floor, mass_of);
    most_above = most_above_of(total);
    floor = fmaxf(floor, fmaxf(mass_of.nucleus_floor(total, most_above, row.width), mass_of.floor(least_mass)));
  };
  const bool has_top_p_alone = has_top_p && !has_top_k;
  if (has_top_p_alone) count_total();

  // Under top-p alone a shortlist is a bet that BET tokens hold the nucleus. If not, the pass that lists them is wasted.
  constexpr int BET = 128;
  const bool has_small_k = has_top_k && top_k <= GroupMaxima::MAX_K;
  if (has_small_k || has_top_p_alone || maxima.count(floor) <= GroupMaxima::MAX_K) {
    const float bound = maxima.bound(has_small_k ? top_k : has_top_p_alone ? BET : GroupMaxima::MAX_K, floor);
    Shortlist list(memory.shortlist, cluster, row, bound, mass_of);
    u64 listed = has_top_p_alone && list.fits() ? list.total() : 0;
    if (list.fits() && (!has_top_p_alone || bound == floor || listed > most_above)) {
      if (cluster.rank > 0) return;
      if (has_top_k) list.keep_top_k(top_k);
      if (has_top_p && has_top_k) most_above = most_above_of(listed = list.total());
      if (listed > most_above) list.keep_top_p(listed, most_above, mass_of);
      return list.draw(uniform, least_mass, args.tokens[index]);
    }
    if (has_small_k) floor = bound;
  }

  if (has_top_k) floor = histogram.threshold(floor, highest, top_k - 1, [](float) { return u64(1); });
  if (has_top_p && has_top_k) count_total();
  if (has_top_p) floor = histogram.threshold(floor, highest, most_above, mass_of);
  histogram.draw(floor, uniform, least_mass, mass_of, args.tokens[index]);
}
