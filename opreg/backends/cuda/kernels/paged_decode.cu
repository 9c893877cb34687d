// Paged attention for one or a few queries a sequence, in one launch.
//
// The warps of a cluster take turns at the key tiles of a row tile. Their results are joined in each block, and then
// through distributed shared memory. If the row tile is cut among several shares, the last of these joins their results
// through global memory. It waits only for blocks that were started before it, and that do not wait before they send.
//
// Constants: WARPS, BLOCKS_PER_SM and SHARED_BYTES; those of decode_shares.cuh and decode_warp.cuh.

#include "decode_shares.cuh"
#include "decode_warp.cuh"

constexpr int THREADS = 32 * WARPS, MAX_CLUSTER = 8;

// A cluster's results for the two pieces that can be parts of a row tile, by `Piece::is_last`.
using Outbox = Mailbox[2][ITEMS];

struct Args {
  Inputs in;
  Output output;
  FastDivmod kv_heads, cluster_size, shares;
  Outbox* outboxes;
};

struct Memory {
  WarpMemory warps[WARPS];
  Partial inbox[ITEMS + MAX_CLUSTER];
  MBarrier inbox_full;
};
static_assert(sizeof(Memory) <= SHARED_BYTES && sizeof(Mailbox) == 48);

// A block's view of its cluster, whose size is a power of two. The block of rank r owns items r, r + size, ...
class Cluster {
  const Args& args;
  Memory& memory = dynamic_shared<Memory>();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform
  const int size = args.cluster_size.divisor;
  int number = blockIdx.x;
  const int rank = args.cluster_size.divmod(number);
  const int places = (ITEMS - rank + size - 1) & -size;  // `size` of them for each of its items
  int pieces = 0;
  bool pages_are_valid = true;

  // Neighbouring key tiles go to different blocks, so that a short sequence has the bandwidth of all their SMs.
  int first_key_tile() const { return warp * size + rank; }

  // Calls `sink(item, sum)` for each of the block's items, with the sum of `term(place)` over the item's places.
  template <class Term, class Sink> void add_up(Term term, Sink sink) const {
    for (int place = threadIdx.x; place / 32 * 32 < places; place += THREADS) {
      Partial partial = place < places ? term(place) : Partial{};
      partial.add_across(size);
      if ((place & size - 1) == 0 && place < places) sink(place + rank, partial);
    }
  }

  // Brings the first loads into the L2 while the stream's previous kernel ends, on the guess that a share is a row tile.
  // That kernel may still change the indices, which would only waste the prefetch: they are read past the L1 here.
  void prefetch(int b, int kv_head) const {
    const Inputs& in = args.in;
    if (CuSeqlens::present || b >= in.batch.sequences) return;
    const int lane = threadIdx.x % 32;
    u32 key = first_key_tile() * BLOCK_N + lane % BLOCK_N;
    if (lane < ROWS) UNROLLED(i, ceil_div(HEAD_DIM, 64)) prefetch_to_l2(in.q.at({b, 1, 0, kv_head}, lane) + 64 * i);
    if (WINDOWED || key >= in.table.capacity) return;
    const bool is_seen = key < in.batch.lengths.peek(b);
    Slot slot = {b, key};
    if constexpr (Table::present) slot.row = in.table.page_size.divmod(key), slot.page = in.table.entries_of(b).peek(key);
    if (!is_seen | !in.table.is_valid(slot)) return;
    UNROLLED(i, ceil_div(K_BYTES, 128)) prefetch_to_l2(in.k.at(slot, kv_head) + 128 / sizeof(KV) * i);
    UNROLLED(i, ceil_div(V_BYTES, 128)) prefetch_to_l2(in.v.at(slot, kv_head) + 128 / sizeof(KV) * i);
  }

  void attend(const Piece& piece) {
    auto deliver = [&](int item, const Partial& partial) {
      if (piece.earlier_shares == 0 && piece.is_last) partial.finish(args.output, piece.tile, item);
      else args.outboxes[number][piece.is_last][item].send(partial);
    };
    if (pieces > 0) size > 1 ? cluster_sync() : __syncthreads();  // all must have read the previous piece's results
    if (size > 1 && threadIdx.x == 0) memory.inbox_full.arrive_expect_tx(places * sizeof(Partial));
    WarpAttention attention(args.in, piece.tile, memory.warps[warp]);
    attention.run(first_key_tile(), size * WARPS);
    pages_are_valid &= attention.pages_are_valid;
    __syncthreads();
    for (int item = threadIdx.x; item < ITEMS; item += THREADS) {
      Partial terms[WARPS];
      UNROLLED(w, WARPS) terms[w] = memory.warps[w].partial(item);
      const Partial partial = Partial::sum(terms);
      if (size == 1) {
        deliver(item, partial);
        continue;
      }
      const int owner = item & size - 1;
      Partial& to = memory.inbox[item - owner + rank];
      UNROLLED(i, 4) memory.inbox_full.store_async(owner, &to.values[i], partial.values[i]);
      memory.inbox_full.store_async(owner, &to.row_max, partial.row_max);
      memory.inbox_full.store_async(owner, &to.row_sum, partial.row_sum);
    }
    if (size > 1) {
      memory.inbox_full.wait(pieces);
      add_up([&](int place) { return memory.inbox[place]; }, deliver);
    }
    ++pieces;
  }

  // Finishes a row tile whose last piece is this cluster's. That is bound by latency, so a thread reads several shares'
  // results before it adds any.
  void join_shares(const Piece& piece) const {
    constexpr int UNROLL = 4;
    auto term = [&](int place) {
      auto mailbox = [&](int back) -> Mailbox& { return args.outboxes[number - back * args.kv_heads.divisor][back == 0][(place & -size) + rank]; };
      Partial sum;
      for (int first = place & size - 1; first <= piece.earlier_shares; first += UNROLL * size) {
        Partial terms[UNROLL + 1];
        for (bool has_all = false; !has_all;) {
          has_all = true;
          UNROLLED(i, UNROLL) has_all &= mailbox(first + i * size <= piece.earlier_shares ? first + i * size : first).read(terms[i]);
        }
        UNROLLED(i, UNROLL) {
          if (first + i * size <= piece.earlier_shares) mailbox(first + i * size).clear();
          else terms[i] = {};
        }
        terms[UNROLL] = sum, sum = Partial::sum(terms);
      }
      return sum;
    };
    add_up(term, [&](int item, const Partial& partial) { partial.finish(args.output, piece.tile, item); });
  }

 public:
  explicit Cluster(const Args& args) : args(args) {}

  void run() {
    int share = number;
    const int kv_head = args.kv_heads.divmod(share);
    if (size > 1) {
      if (threadIdx.x == 0) memory.inbox_full.init(1);
      cluster_sync();
    }
    if (BLOCKS_PER_SM == 1) prefetch(share / ROW_TILES, kv_head);  // in a larger grid, most blocks start too late for it
    pdl_wait();

    Share own(args.in.batch, share, kv_head, size);
    Piece to_join = {};
    own.for_each_piece(args.shares, [&](const Piece& piece) {
      attend(piece);
      if (piece.earlier_shares > 0 && piece.is_last) to_join = piece;
    });
    if (to_join.is_last) join_shares(to_join);
    assert_indices(own.sequences_are_valid, pages_are_valid);
  }
};

KERNEL(THREADS, BLOCKS_PER_SM) paged_decode(const __grid_constant__ Args args) { Cluster(args).run(); }
