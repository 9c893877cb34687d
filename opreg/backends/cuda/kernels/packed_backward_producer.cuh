// The arguments of packed_backward.cu, and the producer warpgroup that feeds it.
//
// Constants: those of packed_backward.cu.
#pragma once
#include "varlen_producer.cuh"

static_assert(BY_KEY || BLOCK_N >= 64, "a stage must hold one consumer's rows of the result");
static_assert(STAGES % 2 == 0, "stages go in pairs");

constexpr int ROW_OPERANDS = D_FIRST ? 2 : 1;  // only dp needs the second

// What the gradients of a row's scores need. The pass for dq stores one for each row, and the pass by keys reads them.
// A score's weight is 2^((score - offset) · log2(e) - shift).
struct alignas(16) RowRecord {
  float shift, delta;
  float offset;  // 0, but for a maximum that is too large to be part of `shift`
  u32 is_flat;   // whether the scores' gradients are known to be 0

  // Most rows need only the first two fields, which saves two instructions a score and half the reads of records.
  bool is_special() const { return __float_as_uint(offset) | is_flat; }
};

// q and the incoming gradient, or k and v: the operands of the scores, and of their weights' gradient.
struct Pair {
  Heads<const T> first, second;
};

struct Args {
  Batch batch;
  Pair rows, columns;
  Heads<T> d_first, d_second;  // the gradients of `rows`
  Heads<const T> out, remainder;
  const float* row_stats;
  RowRecord* records;  // [tokens, heads]
  float* sink_terms;   // likewise: each row's term of its sink's gradient
  i64 tokens, heads;
  Vector<Sinks> sinks;
  Scoring scoring;
  WorkList list;
};

struct BackwardMemory : Memory {
  RowRecord records[STAGES / 2][BLOCK_N];  // they come and go with the first stage of a pair

  RowRecord* records_at(u32 position) { return records[position % STAGES / 2]; }
};

// The first column of a tile's next step, when `left` steps remain. A pass by keys starts with the last queries, which
// all its blocks see: they then read each at about the same time, and find it in the L2.
inline int first_column_of(const RowTile& tile, int steps, int left) { return tile.start + (BY_KEY ? left - 1 : steps - left) * BLOCK_N; }

class BackwardProducer : TileProducer {
  static constexpr int WARP_COLUMNS = BLOCK_N / 4;
  const Args& args;
  BackwardMemory& memory;

  // For delta: each consumer's rows of the result and of its remainder, a stage each.
  void load_results(const RowTile& tile) {
#pragma unroll 1
    for (int i = 0; i < 2 * CONSUMERS; ++i) {
      const Heads<const T>& from = i % 2 ? args.remainder : args.out;
      queues.kv.produce(kv_position++, [&](KeyTile& to) { gather_rows<V_BYTES>(to, warp * 16, from, tile, i / 2 * 64 + warp * 16); });
    }
  }

  // One operand, 0 or 1, of the columns from `first` on. The first operand brings their records.
  template <int BYTES> void load_columns(int operand, const RowTile& tile, int first) {
    const Heads<const T>& from = operand ? args.columns.second : args.columns.first;
    const int own = warp * WARP_COLUMNS + lane % WARP_COLUMNS, first_head = tile.kv_head * COLUMN_GROUP;
    const int token = tile.origin + u32(first + own) / COLUMN_GROUP, head = first_head + u32(first + own) % COLUMN_GROUP;
    const bool exists = first + own < tile.end;
    queues.kv.produce(kv_position, [&](KeyTile& to) {
      if (BLOCK_N % COLUMN_GROUP == 0 && first + BLOCK_N <= tile.end) {
        load_box(operand, first_head, tile.origin + u32(first) / COLUMN_GROUP, 0);
      } else {
        const T* start = from.data + token * from.token_stride + head * from.head_stride;
        to.gather_async<WARP_COLUMNS, BYTES>(warp * WARP_COLUMNS, exists ? start : nullptr);
      }
      const RowRecord* record = args.records + token * args.heads + head;
      if (BY_KEY && operand == 0 && lane < WARP_COLUMNS) cp_async(memory.records_at(kv_position) + own, record, exists);
    });
    ++kv_position;
  }

  void load_tile(const RowTile& tile, int steps) {
    if (steps == 1) take_tile();
    load_rows<K_BYTES>(args.rows.first, tile);
    if (ROW_OPERANDS == 2) load_rows<V_BYTES>(args.rows.second, tile);
    if (!BY_KEY) load_results(tile);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      if (left == 2) take_tile();
      load_columns<K_BYTES>(0, tile, first_column_of(tile, steps, left));
      if (left == 1) queue_next_tile();
      load_columns<V_BYTES>(1, tile, first_column_of(tile, steps, left));
    }
  }

 public:
  BackwardProducer(const Args& args, BackwardMemory& memory, int warp) : TileProducer(args.list, memory, warp), args(args), memory(memory) {}

  void run() {
    for_each_tile([&](const RowTile& tile, int steps) { load_tile(tile, steps); });
  }
};
