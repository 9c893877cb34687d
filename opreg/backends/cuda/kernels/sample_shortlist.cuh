// The quick way to draw, when few tokens can be kept: list those, and compare each with every other.
#pragma once
#include "sample_cluster.cuh"

// The row's vectors are dealt into GROUPS groups. If k of the groups' maxima reach a logit then so do k tokens, and as a
// rule not many more: 55 for k = 50, and 177 for k = 128.
class GroupMaxima {
  static constexpr int GROUPS = 256, PER_BLOCK = GROUPS / CLUSTER;
  using Keys = int[PER_BLOCK];
  int keys[GROUPS / 32];  // each warp has them all

  int count(int least) const {
    int mine = 0;
    UNROLLED(i, GROUPS / 32) mine += keys[i] >= least;
    return warp_sum(mine);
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

  // A logit that k of the maxima reach, and few more, found by bisection. It is `floor` if at most k reach that.
  float bound(int k, float floor) const {
    if (count(floor) <= k) return floor;
    int low = keys[0], high = highest;
    UNROLLED(i, GROUPS / 32) low = min(low, keys[i]);
    low = max(warp_min(low), key_of(floor));
    while (low < high) {
      const int middle = high - (u32(high) - u32(low)) / 2, reaching = count(middle);
      if (reaching < k) high = middle - 1;
      else low = middle;
      if (reaching >= k && reaching <= k + k / 8) break;
    }
    return logit_of(low);
  }
};

class Shortlist {
  static constexpr int CAPACITY = 256;
  static constexpr int LANES = 8;  // that share the comparisons of one token

  struct Token { float logit; int index; };
  struct Message { int count; alignas(16) Token tokens[CAPACITY]; };

 public:
  struct Shared {
    int count;  // must start as 0
    int keys[CAPACITY], places[CAPACITY];  // a place is the index negated, so that a larger one comes first, as a key does
    u64 masses[2][CAPACITY];               // a filter reads one and writes the other
  };

  // Lists the tokens of at least `bound`, in every block.
  Shortlist(Shared& memory, Cluster& cluster, const LogitRow& row, float bound, const Masses& mass_of) : memory(memory) {
    Message& draft = cluster.draft<Message>();
    row.each_vector(bound, [&](const Vec<T, VEC>& logits, int at) {
      int found = 0;
      UNROLLED(i, VEC) found += logits[i] >= bound;
      int slot = atomicAdd(&memory.count, found);
      if (slot + found <= CAPACITY) UNROLLED(i, VEC) if (logits[i] >= bound) draft.tokens[slot++] = {logits[i], at + i};
    });
    __syncthreads();
    if (threadIdx.x == 0) draft.count = memory.count;
    const auto all = cluster.all_gather<Message>([](const Message& own) { return 16 + min(own.count, CAPACITY) * int(sizeof(Token)); });

    int owner = 0, skipped = 0;
    UNROLLED(rank, CLUSTER) {
      if (threadIdx.x >= count) owner = rank, skipped = count;
      count += all[rank].count;
    }
    if (!fits()) return;
    if (threadIdx.x < count) {
      const Token token = all[owner].tokens[threadIdx.x - skipped];
      memory.keys[threadIdx.x] = key_of(token.logit), memory.places[threadIdx.x] = -token.index;
      memory.masses[0][threadIdx.x] = mass_of(token.logit);
    }
    __syncthreads();
  }

  bool fits() const { return count <= CAPACITY; }

  u64 total() const {
    u64 sum = 0;
    for (int i = lane(); i < count; i += 32) sum += mass(i);
    return warp_sum(sum);
  }

  // Keeps the tokens that fewer than k exceed.
  void keep_top_k(int k) {
    filter([](int) { return 1; }, [&](int, int larger, int) { return larger < k; });
  }

  // Keeps the tokens that have at least `least_mass`, and above which lies at most `target_of(total)`.
  template <class Target> void keep_top_p(Target target_of, u64 least_mass) {
    filter([&](int j) { return mass(j); }, [&](int i, u64 above, u64 total) { return above <= target_of(total) && mass(i) >= least_mass; });
  }

  // One thread calls `found(index)`, for the token whose stretch of the cumulative mass holds `target_of(total)`.
  template <class Target, class Found> void draw(Target target_of, Found found) const {
    compare(memory.places, [&](int j) { return mass(j); }, [&](int i, u64 before, u64 total) {
      if (target_of(total) - before < mass(i)) found(-memory.places[i]);
    });
  }

 private:
  Shared& memory;
  int count = 0, current = 0;

  u64 mass(int i) const { return memory.masses[current][i]; }

  // Calls `then(i, weight of the tokens whose `order` is larger, weight of all)` for each token i.
  template <class Weigh, class Then> void compare(const int* order, Weigh weigh, Then then) const {
    for (int i = threadIdx.x / LANES; i - lane() / LANES < count; i += THREADS / LANES) {
      const int own = order[min(i, count - 1)];
      decltype(weigh(0)) larger = 0, total = 0;
#pragma unroll 4
      for (int j = threadIdx.x % LANES; j < count; j += LANES) {
        const auto weight = weigh(j);
        total += weight, larger += order[j] > own ? weight : 0;
      }
      larger = warp_sum<LANES>(larger), total = warp_sum<LANES>(total);
      if (i < count && threadIdx.x % LANES == 0) then(i, larger, total);
    }
  }

  template <class Weigh, class Keeps> void filter(Weigh weigh, Keeps keeps) {
    compare(memory.keys, weigh, [&](int i, auto larger, auto total) { memory.masses[current ^ 1][i] = keeps(i, larger, total) ? mass(i) : 0; });
    current ^= 1;
    __syncthreads();
  }
};
