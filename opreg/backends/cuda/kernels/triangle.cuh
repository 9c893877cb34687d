// What the triangle update's projections share. ops/triangle_steps.py has the order of the kernels.
//
// A block keeps its layers in shared memory. Its WARPGROUPS work on tiles of their own and never wait for one another,
// so that one's products overlap another's gates. A tile's positions are the rows of its fragments and accumulators.
//
// Constants: C and D; WARPGROUPS; SHARED_BYTES; the operand types in `Inputs`; those of triangle_panels.cuh.
#pragma once
#include "triangle_panels.cuh"
#include "vectors.cuh"

constexpr int THREADS = 128 * WARPGROUPS, C_PANELS = panels(C), D_PANELS = panels(D), AB_PANELS = panels(2 * D);
constexpr bool ROWS = false, PLANES = true;  // which of them a panel is part of. Planes are transposed

struct Inputs {
  const T *x, *grad;
  T* operands;
  const T *sums, *p_in_weight, *g_in_weight, *p_out_weight, *g_out_weight;
  Vector<NormInWeight> norm_in_weight;
  Vector<NormInBias> norm_in_bias;
  Vector<PInBias> p_in_bias;
  Vector<GInBias> g_in_bias;
  Vector<NormOutWeight> norm_out_weight;
  Vector<NormOutBias> norm_out_bias;
  Vector<POutBias> p_out_bias;
  Vector<GOutBias> g_out_bias;
  Vector<Mask> mask;
  i64 n;
  FastDivmod padded;
  i64 positions;
  float eps;
};

// A tile, and the pairs (rows of x) at a warp's 16 positions. A plane's side is a multiple of 16, so they are consecutive.
struct Tile : PlaneTile {
  const Inputs& inputs;
  u32 top;  // the pair that the tile would start with, if all its pairs were consecutive with the warp's
  int end;  // the warp's positions below this have a pair

  Tile(const Inputs& inputs, u32 index) : PlaneTile(inputs.positions, index), inputs(inputs) {
    const u32 first = threadIdx.x % 128 / 32 * 16, n = inputs.n;
    u32 batch = index * BLOCK_M + first;
    const u32 j = inputs.padded.divmod(batch), i = inputs.padded.divmod(batch);
    top = (batch * n + i) * n + j - first, end = exists && i < n ? first + n - j : 0;
  }

  bool has_pair(int h) const { return first_row() + 8 * h < end; }
  float mask(int h) const { return has_pair(h) ? inputs.mask.number(top + first_row() + 8 * h, 1.f) : 0.f; }

  // A panel of a matrix like x.
  Lines rows(const T* matrix, int panel) const {
    const int column = 64 * panel + own_column();
    return {matrix + (u64(top + own_line()) * C + column), C, C % 64 == 0 || column < C ? end : 0};
  }
};

// A float for each channel, and 0 in the padding. `(i)` is the value for a thread's accumulator element i.
template <int CHANNELS> struct ChannelValues {
  float2 pairs[32 * panels(CHANNELS)];

  template <class S> void load(const Vector<S>& vector) {
    float* values = reinterpret_cast<float*>(pairs);
    static_assert(64 * panels(CHANNELS) <= THREADS);
    if (threadIdx.x < 64 * panels(CHANNELS)) values[threadIdx.x] = threadIdx.x < CHANNELS ? vector.number(threadIdx.x, 0.f) : 0.f;
  }
  float operator()(int i) const {
    const float2 pair = pairs[i / 4 * 4 + threadIdx.x % 4];
    return i % 2 ? pair.y : pair.x;
  }
};

// A linear layer's matrix, from IN channels to OUT. Its methods start wgmmas, for 64 of its OUT channels.
template <int OUT, int IN> struct Matrix : SwizzledTile<64 * panels(OUT), 2 * IN> {
  void load_async(const T* matrix) {
    constexpr int CHUNKS = 8 * panels(IN);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < 64 * panels(OUT) * CHUNKS; i += THREADS) {
      const u32 row = i / CHUNKS, chunk = i % CHUNKS;
      cp_async(&this->at(row, chunk), matrix + row * IN + 8 * chunk, row < OUT && 8 * chunk < IN);
    }
  }
  void forward(float (&result)[32], const Fragment (&rows)[panels(IN)], int panel) const {
    UNROLLED(k, ceil_div(IN, 16)) {
      wgmma<false>(T{}, result, rows[k / 4].words + k % 4 * 4, this->template descriptor<false>(64 * panel, 2 * k), k > 0);
    }
  }
  void backward(float (&d_rows)[32 * panels(IN)], const Fragment& grad, int panel, bool accumulate) const {
    UNROLLED(k, 4) {
      const u64 rows = this->template descriptor<true>(64 * panel + 16 * k, 0);
      wgmma<true>(T{}, d_rows, grad.words + 4 * k, rows, accumulate || k > 0);
    }
  }
};

template <int WIDTH> struct Norm {
  ChannelValues<WIDTH> weight, bias;

  template <class Weight, class Bias> void load(const Weight& weights, const Bias& biases) {
    weight.load(weights), bias.load(biases);
  }
};

// Rounds `value(i)` for the elements of one panel, where i counts through all panels.
template <class Value> Fragment round_panel(int panel, Value value) {
  float values[32];
  UNROLLED(i, 32) values[i] = value(32 * panel + i);
  return rounded<T>(values);
}

// A tile's rows and their statistics. Where there is no pair, rstd is 0, even if eps is.
template <int WIDTH> struct Normalized {
  static constexpr int PANELS = panels(WIDTH), COUNT = WIDTH / 2;  // a thread's elements that are not padding
  Fragment rows[PANELS];
  float mean[2], rstd[2];

  template <bool TRANSPOSED, class Source> static Normalized take(Source& stream, int first_item, const Tile& tile) {
    Normalized z;
    UNROLLED(p, PANELS) z.rows[p] = stream.take(first_item + p).template read<TRANSPOSED>();
    UNROLLED(h, 2) {
      z.mean[h] = row_mean(h, [&](int i, float sum) { return sum + z.rows[i / 32][i % 32]; });
      const float variance = row_mean(h, [&](int i, float sum) { return fmaf(z.centered(i), z.centered(i), sum); });
      z.rstd[h] = tile.has_pair(h) ? rsqrtf(variance + tile.inputs.eps) : 0.f;
    }
    return z;
  }

  float centered(int i) const { return rows[i / 32][i % 32] - mean[i / 2 % 2]; }
  float operator()(int i) const { return i < COUNT ? centered(i) * rstd[i / 2 % 2] : 0.f; }

  void affine(Fragment (&result)[PANELS], const Norm<WIDTH>& norm) const {
    UNROLLED(p, PANELS) result[p] = round_panel(p, [&](int i) { return fmaf((*this)(i), norm.weight(i), norm.bias(i)); });
  }

  // From the gradient of the norm's result, to that of its rows.
  void backward(Fragment (&result)[PANELS], float (&grad)[32 * PANELS], const Norm<WIDTH>& norm) {
    // Otherwise the compiler would keep the centered rows from the forward, in twice the registers.
    UNROLLED(p, PANELS) UNROLLED(w, 16) rows[p].words[w] = opaque(rows[p].words[w]);
    UNROLLED(i, COUNT) grad[i] *= norm.weight(i);
    float offset[2], slope[2];
    UNROLLED(h, 2) {
      offset[h] = -row_mean(h, [&](int i, float sum) { return sum + grad[i]; }) * rstd[h];
      slope[h] = -row_mean(h, [&](int i, float sum) { return fmaf(grad[i], centered(i), sum); }) * rstd[h] * rstd[h] * rstd[h];
    }
    auto gradient = [&](int i) { return fmaf(centered(i), slope[i / 2 % 2], fmaf(grad[i], rstd[i / 2 % 2], offset[i / 2 % 2])); };
    UNROLLED(p, PANELS) result[p] = round_panel(p, gradient);
  }

 private:
  template <class Add> static float row_mean(int h, Add add) {
    float sums[2] = {-0.f, -0.f};  // two chains, for half the latency
    UNROLLED(j, COUNT / 4) UNROLLED(e, 2) sums[e] = add(4 * j + 2 * h + e, sums[e]);
    return quad_sum(sums[0] + sums[1]) * (1.f / WIDTH);
  }
};

// A projection and its gate, from P_IN and from C channels to OUT. The biases lie apart, as matrices are aligned to 1 KB.
template <int OUT, int P_IN> struct GatedMatrices {
  Matrix<OUT, P_IN> p;
  Matrix<OUT, C> g;

  void load_async(const T* p_weight, const T* g_weight) { p.load_async(p_weight), g.load_async(g_weight); }
};

template <int OUT, class PBias, class GBias> struct GatedBiases {
  ChannelValues<OUT> p, g;

  void load(const Vector<PBias>& p_bias, const Vector<GBias>& g_bias) { p.load(p_bias), g.load(g_bias); }
  float value(int i, float product) const { return PBias::present ? product + p(i) : product; }
  float gate(int i, float product) const {
    return fast_reciprocal(1.f + fast_exp2((GBias::present ? product + g(i) : product) * -LOG2E));
  }
};

// One panel of a projection and of its gate, which is after the sigmoid.
struct Gated {
  float value[32], gate[32];

  template <class Matrices, class Biases, class PRows>
  Gated(const Matrices& matrices, const Biases& biases, const PRows& p_rows, const Fragment (&n)[C_PANELS], int panel) {
    wgmma_fence();
    matrices.g.forward(gate, n, panel);
    matrices.p.forward(value, p_rows, panel);
    wgmma_commit();
    wgmma_wait();
    fence_operand(gate), fence_operand(value);
    UNROLLED(i, 32) gate[i] = biases.gate(32 * panel + i, gate[i]), value[i] = biases.value(32 * panel + i, value[i]);
  }

  // The gradients of the value, and of the sigmoid's argument, from `grad(i)`.
  template <class Grad> void backward(Fragment& d_value, Fragment& d_logit, Grad grad) const {
    d_value = round_panel(0, [&](int i) { return grad(i) * gate[i]; });
    d_logit = round_panel(0, [&](int i) { return grad(i) * gate[i] * fmaf(-value[i], gate[i], value[i]); });
  }
};

// The layers before the sum over k, and those after it.
struct LayersIn {
  GatedMatrices<2 * D, C> matrices;
  GatedBiases<2 * D, PInBias, GInBias> biases;
  Norm<C> norm_in;

  void load(const Inputs& inputs) {
    matrices.load_async(inputs.p_in_weight, inputs.g_in_weight);
    biases.load(inputs.p_in_bias, inputs.g_in_bias), norm_in.load(inputs.norm_in_weight, inputs.norm_in_bias);
  }
};

struct LayersOut {
  GatedMatrices<C, D> matrices;
  GatedBiases<C, POutBias, GOutBias> biases;
  Norm<C> norm_in;
  Norm<D> norm_out;

  void load(const Inputs& inputs) {
    matrices.load_async(inputs.p_out_weight, inputs.g_out_weight), biases.load(inputs.p_out_bias, inputs.g_out_bias);
    norm_in.load(inputs.norm_in_weight, inputs.norm_in_bias), norm_out.load(inputs.norm_out_weight, inputs.norm_out_bias);
  }
};

// A kernel's body. `source(tile, item)` gives the Lines of each of a tile's ITEMS panels, and `compute(layers, stream,
// tile)` takes them from the stream.
template <class Layers, int ITEMS, class Source, class Compute>
void for_tiles(const Inputs& inputs, Source source, Compute compute) {
  struct Memory {
    Layers layers;
    Panel slots[WARPGROUPS][SLOTS];
  };
  static_assert(sizeof(Memory) <= SHARED_BYTES);
  Memory& memory = dynamic_shared<Memory>();
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);  // tells the compiler that it is uniform
  pdl_wait();
  auto load = [&](Panel& slot, u32 tile, int item) { slot.load_async(source(Tile(inputs, tile), item)); };
  auto stream = make_stream<ITEMS>(memory.slots[warpgroup], blockIdx.x * WARPGROUPS + warpgroup, gridDim.x * WARPGROUPS, load);
  memory.layers.load(inputs);
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();
  for (; Tile(inputs, stream.tile).exists; stream.next_tile()) compute(memory.layers, stream, Tile(inputs, stream.tile));
}
