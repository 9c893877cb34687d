// The backward of triangle_project_out.cu: the gradient of the sums, and what ops/triangle_steps.py says of `work`.
//
// Constants: FOR_PARAMETERS; those of triangle.cuh.

#include "triangle.cuh"

struct Args {
  Inputs inputs;
  T *work, *d_sums;
};

constexpr int X = 0, SUMS = X + C_PANELS, GRAD = SUMS + D_PANELS, ITEMS = GRAD + C_PANELS;  // the stream's panels

KERNEL(THREADS, 1) triangle_project_out_backward(const __grid_constant__ Args args) {
  auto source = [&](const Tile& tile, int item) {
    if (item < SUMS) return tile.rows(args.inputs.x, item);
    return item < GRAD ? tile.planes(args.inputs.sums, 0, D, item - SUMS) : tile.rows(args.inputs.grad, item - GRAD);
  };
  for_tiles<LayersOut, ITEMS>(args.inputs, source, [&](const LayersOut& layers, auto& stream, const Tile& tile) {
    Fragment n[C_PANELS], m[D_PANELS];
    Normalized<C>::take<ROWS>(stream, X, tile).affine(n, layers.norm_in);
    auto z = Normalized<D>::take<PLANES>(stream, SUMS, tile);
    z.affine(m, layers.norm_out);
    if (FOR_PARAMETERS) UNROLLED(p, D_PANELS) stream.template put<PLANES>(round_panel(p, z), tile.planes(args.work, C, D, p));

    Fragment d_value[C_PANELS];
    UNROLLED(p, C_PANELS) {
      const Gated gated(layers.matrices, layers.biases, m, n, p);
      const Fragment grad = stream.take(GRAD + p).template read<ROWS>();
      Fragment d_logit;
      gated.backward(d_value[p], d_logit, [&](int i) { return grad[i]; });
      stream.template put<PLANES>(d_logit, tile.planes(args.work, 0, C, p));
      if (FOR_PARAMETERS) stream.template put<PLANES>(d_value[p], tile.planes(args.work, C + D, C, p));
    }

    float d_m[32 * D_PANELS];
    wgmma_fence();
    UNROLLED(p, C_PANELS) layers.matrices.p.backward(d_m, d_value[p], p, p > 0);
    wgmma_commit();
    wgmma_wait();
    fence_operand(d_m);
    Fragment d_sums[D_PANELS];
    z.backward(d_sums, d_m, layers.norm_out);
    UNROLLED(p, D_PANELS) stream.template put<PLANES>(d_sums[p], tile.planes(args.d_sums, 0, D, p));
  });
}
