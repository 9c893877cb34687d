// Every activation, forward and backward: an elementwise formula of up to five inputs and three results.
//
// A thread owns VECS_PER_THREAD vectors of a row. Without column sums it has one row, so the grid is flat and the
// hardware balances it. With them it loops over rows, and its block leaves one row of partial sums for column_sums.cu.
//
// Constants: Formula, Activation, T; the operands In0 .. In4 and Out0 .. Out2; THREADS in a block, THREADS_X of them
// along a row; SUMS, the number of results that are also summed over rows; and those of tensors.cuh.

#include "activations.cuh"
#include "tensors.cuh"

struct Results { float at[3]; };

struct Gated {
  static Results apply(float gate, float up, float gate_bias, float up_bias, float, float) {
    return {round_to_dtype(Activation::value(gate + gate_bias)) * (up + up_bias)};
  }
};

struct GatedBackward {
  static Results apply(float grad, float gate, float up, float gate_bias, float up_bias, float) {
    gate += gate_bias, up += up_bias;
    const float value = Activation::value(gate);
    return {grad * up * Activation::derivative(gate), grad * value, round_to_dtype(value) * up};
  }
};

struct Activated {
  static Results apply(float x, float bias, float, float, float, float) { return {Activation::value(x + bias)}; }
};

struct ActivatedBackward {
  static Results apply(float grad, float x, float bias, float, float, float) {
    const float derivative = Activation::derivative(x + bias);
    constexpr bool RECTIFIES = same_type<Activation, Relu> || same_type<Activation, Relu2>;
    return {RECTIFIES && derivative == 0.f ? 0.f : grad * derivative};  // ReLU stops even an infinite gradient
  }
};

struct DropoutAdd {
  static Results apply(float x, float bias, float residual, float keep, float gate, float scale) {
    return {fmaf((x + bias) * (In4::present ? gate : 1.f), In3::present ? keep * scale : 1.f, residual)};
  }
};

struct DropoutAddBackward {
  static Results apply(float grad, float x, float bias, float keep, float gate, float scale) {
    grad *= In3::present ? keep * scale : 1.f;
    return {grad * (In4::present ? gate : 1.f), grad * (x + bias)};
  }
};

// These work on whole vectors, so that their steps take two elements at a time. They have no bias.
constexpr bool STEPWISE = same_type<Formula, Activated> && (same_type<Activation, GeluNew> || same_type<Activation, GeluFast>);

struct Args {
  float* partials;  // [splits, SUMS, width]
  Tensors<8> tensors;
  FastDivmod column_tiles;  // blocks along a row
  i64 splits;               // blocks that share the rows
  float scale;
};

KERNEL(THREADS) pointwise(const __grid_constant__ Args args) {
  const auto& tensors = args.tensors;
  i64 split = blockIdx.x;
  constexpr int SPAN = THREADS_X * VEC;
  const i64 start = args.column_tiles.divmod(split) * VECS_PER_THREAD * SPAN, first = start + threadIdx.x * VEC;
  const int remaining = min(tensors.width - first, i64(VECS_PER_THREAD * SPAN));
  if (SUMS == 0 && remaining <= 0) return;
  auto column = [&](int u) { return Column{first + u * SPAN, u * SPAN < remaining}; };
  float sums[2][VECS_PER_THREAD][VEC] = {};

  for (i64 row = split * blockDim.y + threadIdx.y; row < tensors.rows; row += args.splits * blockDim.y) {
    const Coord coord = tensors.coord(row);
    struct { VecOf<In0> a; VecOf<In1> b; VecOf<In2> c; VecOf<In3> d; VecOf<In4> e; } in[VECS_PER_THREAD];
    const auto a = tensors.row<In0>(0, coord);
    const auto b = tensors.row<In1>(1, coord);
    const auto c = tensors.row<In2>(2, coord);
    const auto d = tensors.row<In3>(3, coord);
    const auto e = tensors.row<In4>(4, coord);
    const auto out0 = tensors.row<Out0>(5, coord);
    const auto out1 = tensors.row<Out1>(6, coord);
    const auto out2 = tensors.row<Out2>(7, coord);
    pdl_wait_rows(a, b, c, d, e, out0, out1, out2);
    UNROLLED(u, VECS_PER_THREAD) {
      const Column at = column(u);
      in[u] = {a.load(at), b.load(at), c.load(at), d.load(at), e.load(at)};
    }
    UNROLLED(u, VECS_PER_THREAD) {
      if constexpr (STEPWISE) {
        out0.store(column(u), stepwise_gelu<Activation>(in[u].a));
        continue;
      }
      float results[3][VEC];
      UNROLLED(i, VEC) {
        const Results result = Formula::apply(in[u].a[i], in[u].b[i], in[u].c[i], in[u].d[i], in[u].e[i], args.scale);
        UNROLLED(k, 3) results[k][i] = result.at[k];
        UNROLLED(k, 2) sums[k][u][i] += result.at[k];
      }
      out0.store(column(u), results[0]);
      out1.store(column(u), results[1]);
      out2.store(column(u), results[2]);
    }
    if constexpr (SUMS == 0) return;
  }

  if constexpr (SUMS > 0) {
    pdl_wait();  // for threads that had no row, and so have not waited yet
    UNROLLED(k, SUMS) {
      sum_over_y<THREADS>(sums[k], [&](int offset, float sum) {
        const i64 at = start + offset;
        if (at < tensors.width) args.partials[(split * SUMS + k) * tensors.width + at] = sum;
      }, {THREADS_X, THREADS / THREADS_X});
    }
  }
}
