// The gradients of a layer norm's parameters, and of those of up to three linear layers that read its result. They come
// from the sums G and t that ops/triangle_steps.py describes, which have the layers' rows one after another.
//
// Constants: WIDTH; the operand types in `Args`.

constexpr int RANK = 1, VEC = 1;
using Index = int;
using T = bfloat16;
#include "tensors.cuh"
#include "vectors.cuh"

template <class Bias> struct Layer {
  const T* matrix;
  T* d_matrix;  // null if it is not wanted
  typename Bias::type* d_bias;
  i64 height;
};

struct Args {
  const float *products, *totals;
  Vector<NormWeight> norm_weight;
  Vector<NormBias> norm_bias;
  typename DNormWeight::type* d_norm_weight;
  typename DNormBias::type* d_norm_bias;
  Layer<FirstBias> first;
  Layer<SecondBias> second;
  Layer<ThirdBias> third;
};

KERNEL(1024) triangle_linear_gradients(const __grid_constant__ Args args) {
  const int left = blockIdx.x * blockDim.x, column = left + threadIdx.x;
  pdl_wait();
  const float scale = args.norm_weight.number(column, 1.f), shift = args.norm_bias.number(column, 0.f);
  float d_norm[2][1] = {};
  int top = 0;
  auto add = [&](const auto& layer, auto d_bias) {
    for (int row = threadIdx.y; row < layer.height; row += blockDim.y) {
      const float product = args.products[(top + row) * WIDTH + column], total = args.totals[top + row];
      const float weight = load<1, true>(layer.matrix, row * WIDTH + column, 1)[0];
      d_norm[0][0] = fmaf(weight, product, d_norm[0][0]), d_norm[1][0] = fmaf(weight, total, d_norm[1][0]);
      store<true>(layer.d_matrix, row * WIDTH + column, 1, rounded<T, 1>({fmaf(product, scale, total * shift)}), layer.d_matrix);
      d_bias.store({row, column == 0}, {total});
    }
    top += layer.height;
  };
  add(args.first, Row<FirstBias>{args.first.d_bias, 1});
  add(args.second, Row<SecondBias>{args.second.d_bias, 1});
  add(args.third, Row<ThirdBias>{args.third.d_bias, 1});
  sum_over_y<1024>(d_norm, [&](int offset, float sum) {
    const int at = left + offset % blockDim.x;
    const float value[] = {sum};
    Row<DNormWeight>{args.d_norm_weight, 1}.store({at, offset < blockDim.x}, value);
    Row<DNormBias>{args.d_norm_bias, 1}.store({at, offset >= blockDim.x}, value);
  });
}
