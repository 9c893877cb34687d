// The quick way to draw, when few tokens can be kept: list those, and compare each with every other.
#pragma once
#include "sample_cluster.cuh"

// The row's vectors are dealt into GROUPS groups. If k of the groups' maxima reach a logit then so do k tokens, and as a
// rule not many more: 53 for k = 50, and 355 for k = 256.
class GroupMaxima {
  static constexpr int GROUPS = 512, PER_BLOCK = GROUPS / CLUSTER;
  using Keys = int[PER_BLOCK];
  int keys[GROUPS / 32];  // each warp has them all

  int count(int least) const {
    int counts[4] = {};  // independent chains
    UNROLLED(i, GROUPS / 32) counts[i % 4] += keys[i] >= least;
    return warp_sum(counts[0] + counts[1] + counts[2] + counts[3]);
  }

  int bisect(int k, int floor) const {
    int low = keys[0], high = highest;
    UNROLLED(i, GROUPS / 32) low = min(low, keys[i]);
    low = warp_min(low);
    if (low < floor && count(floor) <= k) return floor;
    for (low = max(low, floor); low < high;) {
      const int middle = high - (u32(high) - u32(low)) / 2, reaching = count(middle);
      if (reaching < k) high = middle - 1;
      else low = middle;
      if (reaching >= k && reaching <= k + 8) break;
    }
    return low;
  }

 public:
  static constexpr int MAX_K = GROUPS / 2;
  int highest;

  // Must come before the cluster starts, and the constructor must send its first message.
  static void prepare(Cluster& cluster) {
    if (threadIdx.x < PER_BLOCK) cluster.draft<Keys>()[threadIdx.x] = key_of(-infinity());
  }

  GroupMaxima(Cluster& cluster, float thread_maximum) {
    atomicMax(&cluster.draft<Keys>()[threadIdx.x % PER_BLOCK], key_of(thread_maximum));
    const auto all = cluster.all_gather<Keys>();
    UNROLLED(i, GROUPS / 32) keys[i] = all[32 * i / PER_BLOCK][32 * i % PER_BLOCK + lane()];
    highest = keys[0];
    UNROLLED(i, GROUPS / 32) highest = max(highest, keys[i]);
    highest = warp_max(highest);
  }

  int count(float least) const { return count(key_of(least)); }

  // A logit that k of the maxima reach, and few more. It is `floor` if at most k reach that. A block may ask once.
  float bound(int k, float floor) const {
    int& result = shared<int>();
    if (threadIdx.x < 32) {  // all warps at once would queue for the ALUs
      const int key = bisect(k, key_of(floor));
      if (threadIdx.x == 0) result = key;
    }
    __syncthreads();
    return result == key_of(floor) ? floor : logit_of(result);
  }
};

class Shortlist {
  static constexpr int CAPACITY = 2 * GroupMaxima::MAX_K;
  static constexpr int LANES = 8;  // that share the comparisons of one token
  static constexpr int MAX_FILTERS = 3;
  static_assert(CAPACITY <= THREADS);

  struct alignas(8) Found { float logit; int index; };
  struct Message { int count; alignas(16) Found found[CAPACITY]; };
  struct alignas(16) Token { int key, index; u64 mass; };

 public:
  struct Shared {
    Token tokens[2][CAPACITY];    // a filter copies from one to the other
    int counts[1 + MAX_FILTERS];  // the tokens that this block has found, then those that each filter has kept
  };

  // Must come before the cluster starts.
  static void prepare(Shared& memory) {
    if (threadIdx.x <= MAX_FILTERS) memory.counts[threadIdx.x] = 0;
  }

  // Lists the tokens of at least `bound`, in every block and in no order.
  Shortlist(Shared& memory, Cluster& cluster, const LogitRow& row, float bound, const Masses& mass_of) : memory(memory) {
    Message& draft = cluster.draft<Message>();
    row.each_sparse(bound, [&](float logit, int index) {
      if (const int slot = atomicAdd(&memory.counts[0], 1); slot < CAPACITY) draft.found[slot] = {logit, index};
    });
    __syncthreads();
    if (threadIdx.x == 0) draft.count = memory.counts[0];
    const auto all = cluster.all_gather<Message>([](const Message& own) {
      return int(sizeof(Message) - (CAPACITY - min(own.count, CAPACITY)) * sizeof(Found));
    });

    int owner = 0, skipped = 0;
    UNROLLED(rank, CLUSTER) {
      if (threadIdx.x >= count) owner = rank, skipped = count;
      count += all[rank].count;
    }
    if (!fits()) return;
    if (threadIdx.x < count) {
      const auto [logit, index] = all[owner].found[threadIdx.x - skipped];
      memory.tokens[0][threadIdx.x] = {key_of(logit), index, mass_of(logit)};
    }
    __syncthreads();
  }

  bool fits() const { return count <= CAPACITY; }

  // The sum of the masses of at least `least_mass`.
  u64 total(u64 least_mass = 0) const {
    u64 sum = 0;
#pragma unroll 1
    for (int i = lane(); i < count; i += 32) sum += at_least(token(i).mass, least_mass);
    return warp_sum(sum);
  }

  void keep_top_k(int k) {
    compare([](const Token& own, const Token& other) { return int(other.key > own.key); },
            [&](const Token& own, int larger) { if (larger < k) keep(own); });
    end_filter();
  }

  // Keeps the tokens above which lies at most `most_above` of the list's `total`.
  void keep_top_p(u64 total, u64 most_above, const Masses& mass_of) {
    if (count > THREADS / LANES) {  // the comparisons would take several turns, so first drop what is sure to go
      const int floor = key_of(mass_of.nucleus_floor(total, most_above, count));
      if (threadIdx.x < count && token(threadIdx.x).key >= floor) keep(token(threadIdx.x));
      end_filter();
    }
    compare([](const Token& own, const Token& other) { return other.key > own.key ? other.mass : 0; },
            [&](const Token& own, u64 above) { if (above <= most_above) keep(own); });
    end_filter();
  }

  // Draws among the tokens of at least `least_mass`.
  void draw(float uniform, u64 least_mass, i64& drawn) const {
    if (threadIdx.x / 32 * (32 / LANES) >= count) return;  // the warp has no token
    const u64 target = draw_target(total(least_mass), uniform);
    auto kept = [&](const Token& token) { return at_least(token.mass, least_mass); };
    compare([&](const Token& own, const Token& other) { return other.index < own.index ? kept(other) : 0; },
            [&](const Token& own, u64 before) { if (before <= target && target < before + kept(own)) drawn = own.index; });
  }

 private:
  Shared& memory;
  int count = 0, filters = 0;

  Token token(int i) const { return memory.tokens[filters % 2][i]; }

  // Calls `then(token, sum of term(token, other) over all the others)` for each token.
  template <class Term, class Then> void compare(Term term, Then then) const {
#pragma unroll 1
    for (int i = threadIdx.x / LANES; i - lane() / LANES < count; i += THREADS / LANES) {
      const Token own = token(min(i, count - 1));
      decltype(term(own, own)) sum = 0;
#pragma unroll 4
      for (int j = threadIdx.x % LANES; j < count; j += LANES) sum += term(own, token(j));
      sum = warp_sum<LANES>(sum);
      if (i < count && threadIdx.x % LANES == 0) then(own, sum);
    }
  }

  void keep(const Token& kept) { memory.tokens[(filters + 1) % 2][atomicAdd(&memory.counts[filters + 1], 1)] = kept; }

  void end_filter() {
    __syncthreads();
    count = memory.counts[++filters];
  }
};
