// One warp's attention of up to 16 rows to some tiles of keys, with mma.sync.
//
// Decoding is bound by memory, so each warp has its own ring of STAGES tiles, and never waits for another warp.
//
// An fp8 cache is widened in registers. ldmatrix moves pairs of bytes, so that a thread gets four neighbouring channels
// where a 16-bit cache gives it two and two. The queries and the result use the same order, and nothing is shuffled.
// One instruction makes two float16 of them, and it would take four to make bfloat16. So the products are in float16,
// and powers of two bring the queries and the weights into its range.
//
// Constants: BLOCK_N, the keys in a tile; STAGES; those of decode_splits.cuh.
#pragma once
#include "decode_splits.cuh"
#include "swizzled_tile.cuh"

// An ldmatrix takes 32 bytes from each of 16 keys, which is SPAN channels.
constexpr int SPAN = 32 / sizeof(KV), K_SPANS = ceil_div(K_BYTES, 32), V_SPANS = ceil_div(V_BYTES, 32);
constexpr int K_STEPS = K_SPANS * SPAN / 16, THREAD_ROWS = ROWS > 8 ? 2 : 1;

constexpr bool NARROWS = FP8 && !same_type<T, half>;
constexpr float WEIGHT_SCALE = NARROWS ? 0x1p14f : 1.f;  // no weight exceeds exp(MAX_GAP)

struct Stage {
  SwizzledTile<BLOCK_N, K_BYTES, true> k;
  SwizzledTile<BLOCK_N, V_BYTES, true> v;
};

union WarpMemory {
  Stage stages[STAGES];
  struct {
    alignas(16) float values[ROWS][V_SPANS * SPAN + 8];  // the padding spreads the rows over the banks
    float row_max[ROWS], row_sum[ROWS];
  } result;

  Partial partial(int item) const {
    const int row = item / ROW_ITEMS;
    const float4 four = reinterpret_cast<const float4*>(result.values[row])[item % ROW_ITEMS];
    return {{four.x, four.y, four.z, four.w}, result.row_max[row], result.row_sum[row]};
  }
};

inline u32 widened(u16 pair) { return fp8_to_halves(float8_e4m3{}, pair); }

class WarpAttention {
  const Inputs& in;
  const RowTile& tile;
  WarpMemory& memory;
  const int lane = threadIdx.x % 32;
  OnlineSoftmax<THREAD_ROWS> softmax;
  u32 q[K_STEPS][4];
  float q_scale[THREAD_ROWS];  // what `narrow_queries` has divided each row by
  float out[V_SPANS * SPAN / 2] = {};

  void load_queries() {
    UNROLLED(h, 2) {
      const int row = lane / 4 + 8 * h;
      const int column = FP8 ? 2 * first_column() : first_column();
      const T* start = in.q.at(tile, row) + column;
      UNROLLED(step, K_STEPS) UNROLLED(i, 2) {
        const int skipped = 16 * step + (FP8 ? 2 : 8) * i;
        const bool exists = tile.has(row) && skipped / 8 < HEAD_DIM / 8;
        q[step][2 * i + h] = h < THREAD_ROWS ? load<2, true>(start, skipped, 1, exists).words[0] : 0;
      }
    }
  }

  // Converts each row from bfloat16 to float16, with its largest element between 2^14 and 2^15. That is exact for all
  // elements above 2^-31 of the largest.
  void narrow_queries() {
    UNROLLED(h, THREAD_ROWS) {
      auto element = [&](int i) { return Vec<T, 2>{q[i / 4][i / 2 % 2 * 2 + h]}[i % 2]; };
      float largest = 0x1p-100f;
      UNROLLED(i, 4 * K_STEPS) largest = fmaxf(largest, fabsf(element(i)));
      const u32 exponent = (__float_as_uint(quad_max(largest)) >> 23) - 14;
      const float factor = __uint_as_float(254 - exponent << 23);
      q_scale[h] = __uint_as_float(exponent << 23);
      UNROLLED(i, 2 * K_STEPS) q[i / 2][i % 2 * 2 + h] = round_pair(half{}, element(2 * i) * factor, element(2 * i + 1) * factor);
    }
  }

  // A lane looks up one key of each tile.
  Slot find(int key0) const { return in.table.find(tile, key0 + lane % BLOCK_N); }

  void fetch(Stage& stage, int key0, Slot slot) {
    if (key0 < tile.end) {
      const bool is_seen = key0 + lane % BLOCK_N < tile.end, is_read = is_seen && in.table.is_valid(slot);
      pages_are_valid &= is_read == is_seen;
      const KV *k = in.k.at(slot, tile.kv_head), *v = in.v.at(slot, tile.kv_head);
      stage.k.gather_async<BLOCK_N, K_BYTES>(0, is_read ? k : nullptr);
      stage.v.gather_async<BLOCK_N, V_BYTES>(0, is_read ? v : nullptr);
    }
    cp_async_commit();
  }

  void multiply_keys(Stage& stage, float (&scores)[BLOCK_N / 2]) const {
    UNROLLED(span, K_SPANS) UNROLLED(j, BLOCK_N / 16) {
      u32 words[4];
      ldmatrix<false>(words, &stage.k.at(lane / 16 * 8 + lane % 8, 2 * span + lane / 8 % 2) + 16 * 8 * j);
      UNROLLED(n, 2) {
        auto& sum = slice<4>(scores, 8 * j + 4 * n);
        const u32* b = words + 2 * n;
        if constexpr (FP8) UNROLLED(i, 2) mma_sync(half{}, sum, q[2 * span + i], widened(b[i]), widened(b[i] >> 16));
        else mma_sync(T{}, sum, q[span], b[0], b[1]);
      }
    }
    if (NARROWS) UNROLLED(i, BLOCK_N / 2) scores[i] *= q_scale[i / 2 % THREAD_ROWS];
  }

  void add_values(Stage& stage, float (&p)[BLOCK_N / 2]) {
    u32 weights[BLOCK_N / 4];
    UNROLLED(i, BLOCK_N / 2) p[i] *= WEIGHT_SCALE;
    if constexpr (FP8) round_pairs<half>(weights, p);
    else round_pairs<T>(weights, p);
    UNROLLED(j, BLOCK_N / 16) UNROLLED(span, V_SPANS) {
      u32 words[4];
      ldmatrix<true>(words, &stage.v.at(lane % 16, 2 * span + lane / 16) + 16 * 8 * j);
      UNROLLED(n, 2) {
        const auto& a = slice<4>(weights, 4 * j);
        const u32* b = words + 2 * n;
        if constexpr (FP8) {  // a word has two channels of two keys: one product takes the even channels, and one the odd
          const u32 low = __byte_perm(b[0], 0, 0x3120), high = __byte_perm(b[1], 0, 0x3120);
          UNROLLED(i, 2) mma_sync(half{}, slice<4>(out, 16 * span + 8 * n + 4 * i), a, widened(low >> 16 * i), widened(high >> 16 * i));
        } else {
          mma_sync(T{}, slice<4>(out, 8 * span + 4 * n), a, b[0], b[1]);
        }
      }
    }
  }

  void store_result() {
    UNROLLED(h, THREAD_ROWS) {
      const int row = lane / 4 + 8 * h;
      const float row_sum = quad_sum(softmax.row_sum[h]);
      if (row >= ROWS) continue;
      UNROLLED(j, V_SPANS * SPAN / 8) UNROLLED(e, 2) {
        const int channel = FP8 ? j / 2 * 16 + 2 * (first_column() + e) + j % 2 : 8 * j + first_column() + e;
        memory.result.values[row][channel] = out[4 * j + 2 * h + e] * (1 / WEIGHT_SCALE);
      }
      if (first_column() == 0) memory.result.row_max[row] = softmax.row_max[h], memory.result.row_sum[row] = row_sum;
    }
  }

 public:
  bool pages_are_valid = true;

  WarpAttention(const Inputs& in, const RowTile& tile, WarpMemory& memory) : in(in), tile(tile), memory(memory), softmax(in.scoring) {}

  // Takes every `stride`th of the tile's key tiles from number `first` on, and leaves the result in shared memory.
  void run(int first, int stride) {
    const int step = stride * BLOCK_N, start = tile.start + first * BLOCK_N;
    Slot slots[STAGES + 1];
    UNROLLED(i, STAGES + 1) slots[i] = find(start + i * step);
    load_queries();
    __syncwarp();  // or the compiler would sink these loads to their uses, and they would wait for one another
    UNROLLED(i, STAGES) fetch(memory.stages[i], start + i * step, slots[i]);
    if constexpr (Table::present) {  // a read of the table that missed the L2 would take longer than a tile
#pragma unroll 1
      for (i64 key = start + i64(STAGES + 1 + lane) * step; key < tile.end; key += 32 * step) in.table.prefetch(tile.origin, key);
    }
    if constexpr (NARROWS) narrow_queries();

    const KeyMask mask(in.batch, tile, lane / 4);
    Slot next = slots[STAGES];
    for (int key0 = start, i = 0; key0 < tile.end; key0 += step, i = i + 1 == STAGES ? 0 : i + 1) {
      float scores[BLOCK_N / 2] = {};
      cp_async_wait<STAGES - 1>();
      __syncwarp();
      multiply_keys(memory.stages[i], scores);
      softmax.add_keys(scores, mask, key0);
      softmax.rescale_sum(out);
      add_values(memory.stages[i], scores);
      __syncwarp();
      // The table is read a tile ahead of the copies, so that they never wait for it.
      const Slot slot = next;
      next = find(key0 + (STAGES + 1) * step);
      fetch(memory.stages[i], key0 + STAGES * step, slot);
    }
    store_result();
  }
};
