// The forward of packed attention, and of paged attention for many queries, on Hopper's wgmma. As in FlashAttention 3,
// a producer warpgroup copies tiles to shared memory, and each consumer warpgroup attends for 64 rows.
//
// A tile's exponentials take half as long as its two GEMMs, so they must overlap. A consumer starts the GEMM for one
// tile's scores together with that for the previous tile's values, and works on the softmax while the latter runs.
//
// Constants: REMAINDER, to store what rounding the result has lost; SHARED_BYTES; those of varlen_consumer.cuh.

#include "online_softmax.cuh"
#include "varlen_consumer.cuh"

static_assert(sizeof(Memory) <= SHARED_BYTES);

struct Args {
  Inputs in;
  Output output;
  WorkList list;
};

class Producer : TileProducer {
  static constexpr int WARP_KEYS = BLOCK_N / 4;
  const Inputs& in;

  // wgmma takes both operands in one type, so fp8 goes through the registers. Lane i has the address of the warp's i-th
  // key, or null. Eight lanes take a key, and the loads start before there is room for them.
  template <int CHANNELS> void widen_keys(const KV* address) const {
    const int row = lane / 8, chunk = lane % 8;
    Vec<KV, 8> loaded[WARP_KEYS / 4][KeyTile::PANELS];
    UNROLLED(i, WARP_KEYS / 4) {
      const KV* from = reinterpret_cast<const KV*>(__shfl_sync(~0u, u64(address), 4 * i + row));
      UNROLLED(p, KeyTile::PANELS) loaded[i][p] = load<8, true>(from + 8 * chunk, 64 * p, 1, from && 64 * p + 8 * chunk < CHANNELS);
    }
    queues.kv.store(kv_position, [&](KeyTile& to) {
      UNROLLED(i, WARP_KEYS / 4) UNROLLED(p, KeyTile::PANELS) {
        auto pair = [&](int j) {
          const Vec<half, 2> halves = {fp8_to_halves(float8_e4m3{}, loaded[i][p].words[j / 2] >> j % 2 * 16)};
          return same_type<T, half> ? halves.words[0] : round_pair(T{}, halves[0], halves[1]);
        };
        to.at(warp * WARP_KEYS + 4 * i + row, 8 * p + chunk) = {pair(0), pair(1), pair(2), pair(3)};
      }
    });
  }

  // The tile of keys or values, `operand` 0 or 1, in which this warp's part starts at `key0`. `slot` is that of key
  // `key0 + lane`.
  template <int BYTES> void load_keys(int operand, const RowTile& tile, int key0, Slot slot) {
    const Cache& cache = operand ? in.v : in.k;
    const int first = warp * WARP_KEYS, count = tile.end - key0;
    const KV* own = lane < count && in.table.is_valid(slot) ? cache.at(slot, tile.kv_head) : nullptr;
    if constexpr (FP8) {
      widen_keys<BYTES>(own);
    } else {
      queues.kv.produce(kv_position, [&](KeyTile& to) {
        if (!USES_TMA || first + count < BLOCK_N) to.gather_async<WARP_KEYS, BYTES>(first, own);
        else load_box(operand, tile.kv_head, key0 - first + (Lengths::present ? 0 : tile.origin), Lengths::present ? tile.origin : 0);
      });
    }
    ++kv_position;
  }

  void load_tile(const RowTile& tile, int key_tiles) {
    int key0 = tile.start + warp * WARP_KEYS;
    Slot next = in.table.find(tile, key0 + lane);
    if (key_tiles == 1) take_tile();
    load_rows<HEAD_DIM * sizeof(T)>(in.q, tile);
#pragma unroll 1
    for (; key_tiles > 0; --key_tiles, key0 += BLOCK_N) {
      const Slot slot = next;
      next = in.table.find(tile, key0 + BLOCK_N + lane);
      if (key_tiles == 2) take_tile();
      load_keys<K_BYTES>(0, tile, key0, slot);
      if (key_tiles == 1) queue_next_tile();
      load_keys<V_BYTES>(1, tile, key0, slot);
    }
  }

 public:
  Producer(const Args& args, Memory& memory, int warp) : TileProducer(args.list, memory, warp), in(args.in) {}

  void run() {
    for_each_tile([&](const RowTile& tile, int key_tiles) { load_tile(tile, key_tiles); });
  }
};

class Consumer {
  static constexpr int K_STEPS = ceil_div(HEAD_DIM, 16);
  const Args& args;
  const Queues queues;
  StoreTile& scratch;
  const int warp, lane = threadIdx.x % 32;
  u32 q_position = 0, kv_position = 0;

  u32 weights[BLOCK_N / 4];
  float out[D / 2];

  void multiply_keys(float (&scores)[BLOCK_N / 2]) {
    multiply_transposed<K_STEPS>(scores, queues.q[q_position], warp / 4 * 64, queues.kv.wait(kv_position));
  }

  // In the queue, a tile's keys are at `kv_position`, and the previous tile's values just before them.
  void attend(const RowTile& tile, int key_tiles, OnlineSoftmax<2>& softmax) {
    const KeyMask mask(args.in.batch, tile, 16 * warp + lane / 4);
    int key0 = tile.start;
    auto add_keys = [&](float (&scores)[BLOCK_N / 2], bool is_last) {
      fence_operand(scores);
      queues.kv.release(kv_position);
      if (is_last) queues.q.release(q_position++);
      softmax.add_keys(scores, mask, key0);
      fence_operand(scores);
      key0 += BLOCK_N;
      // This wait is a loop. Without one here, ptxas moves the next `wgmma_wait` above the softmax, and nothing overlaps.
      queues.kv.wait(kv_position + 1);
    };
    auto finish_values = [&] {
      wgmma_wait();
      fence_operand(out);
      queues.kv.release(kv_position - 1);
    };

    float first_scores[BLOCK_N / 2];
    queues.q.wait(q_position);
    multiply_keys(first_scores);
    wgmma_wait();
    add_keys(first_scores, key_tiles == 1);
    round_pairs<T>(weights, first_scores);
    kv_position += 2;
#pragma unroll 1
    for (int left = key_tiles - 1; left > 0; --left, kv_position += 2) {
      float scores[BLOCK_N / 2];
      multiply_keys(scores);
      accumulate(out, weights, queues.kv[kv_position - 1]);
      wgmma_wait<1>();
      add_keys(scores, left == 1);
      finish_values();
      round_pairs<T>(weights, scores);
      softmax.rescale_sum(out);
    }
    accumulate(out, weights, queues.kv[kv_position - 1]);
    finish_values();
  }

  void epilogue(const RowTile& tile, const OnlineSoftmax<2>& softmax) {
    float factors[2];
    UNROLLED(h, 2) {
      const int row = 16 * warp + lane / 4 + 8 * h;
      factors[h] = args.output.normalizer(tile, row, softmax.row_max[h], quad_sum(softmax.row_sum[h]), tile.has(row) && lane % 4 == 0);
    }
    auto result = [&](int i) { return out[i] * factors[i / 2 % 2]; };
    Heads<T> to = args.output.out;
    store_rows<HEAD_DIM_V>(scratch, to, tile, warp, result);
    to.data = args.output.remainder;
    if (REMAINDER) store_rows<HEAD_DIM_V>(scratch, to, tile, warp, [&](int i) { return result(i) - round_to<T>(result(i)); });
  }

 public:
  Consumer(const Args& args, Memory& memory, int warp)
      : args(args), queues(memory), scratch(memory.scratch[warp]), warp(warp) {}

  void run() {
    const OnlineSoftmax<2> no_keys_yet(args.in.scoring);
    consume_tiles(queues, [&](const RowTile& tile, int key_tiles) {
      OnlineSoftmax<2> softmax = no_keys_yet;
      UNROLLED(i, D / 2) out[i] = 0.f;
      if (key_tiles > 0) attend(tile, key_tiles, softmax);
      epilogue(RowTile(tile), softmax);
    });
  }
};

KERNEL(THREADS, 1) varlen_forward(const __grid_constant__ Args args) {
  Memory& memory = dynamic_shared<Memory>();
  specialize_warps(memory, [&](int warp) { Consumer(args, memory, warp).run(); }, [&](int warp) { Producer(args, memory, warp).run(); });
}
