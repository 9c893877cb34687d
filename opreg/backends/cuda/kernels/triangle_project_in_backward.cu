// The backward of triangle_project_in.cu: dx, and what ops/triangle_steps.py says of `work`. The gradients of a and b
// come in `work` from channel C on, and each panel of them is read before it is overwritten.
//
// Constants: FOR_X and FOR_PARAMETERS, which say what gradients are wanted; those of triangle.cuh.

#include "triangle.cuh"

struct Args {
  Inputs inputs;
  T *work, *dx, *normalized_x;
};

struct Layers : LayersIn {
  Matrix<C, C> g_out;

  void load(const Inputs& inputs) { g_out.load_async(inputs.g_out_weight), LayersIn::load(inputs); }
};

// The stream's panels.
constexpr int X = 0, D_OPERANDS = X + C_PANELS, D_GATE = D_OPERANDS + AB_PANELS, ITEMS = D_GATE + FOR_X * C_PANELS;

KERNEL(THREADS, 1) triangle_project_in_backward(const __grid_constant__ Args args) {
  auto source = [&](const Tile& tile, int item) {
    if (item < D_OPERANDS) return tile.rows(args.inputs.x, item);
    return item < D_GATE ? tile.planes(args.work, C, 2 * D, item - D_OPERANDS) : tile.planes(args.work, 0, C, item - D_GATE);
  };
  for_tiles<Layers, ITEMS>(args.inputs, source, [&](const Layers& layers, auto& stream, const Tile& tile) {
    const float mask[] = {tile.mask(0), tile.mask(1)};
    Fragment n[C_PANELS];
    auto z = Normalized<C>::take<ROWS>(stream, X, tile);
    z.affine(n, layers.norm_in);
    if (FOR_PARAMETERS) UNROLLED(p, C_PANELS) stream.template put<PLANES>(round_panel(p, z), tile.planes(args.normalized_x, 0, C, p));

    float d_n[32 * C_PANELS];
    UNROLLED(p, AB_PANELS) {
      const Gated gated(layers.matrices, layers.biases, n, n, p);
      const Fragment grad = stream.take(D_OPERANDS + p).template read<PLANES>();
      Fragment d_value, d_logit;
      gated.backward(d_value, d_logit, [&](int i) { return grad[i] * mask[i / 2 % 2]; });
      if (FOR_X) {
        wgmma_fence();
        layers.matrices.p.backward(d_n, d_value, p, p > 0), layers.matrices.g.backward(d_n, d_logit, p, true);
        wgmma_commit();
      }
      if (FOR_PARAMETERS) {
        stream.template put<PLANES>(d_value, tile.planes(args.work, C, 2 * D, p));
        stream.template put<PLANES>(d_logit, tile.planes(args.work, C + 2 * D, 2 * D, p));
      }
      wgmma_wait();
    }
    if (!FOR_X) return;

    Fragment d_gate[C_PANELS], dx[C_PANELS];
    UNROLLED(p, C_PANELS) d_gate[p] = stream.take(D_GATE + p).template read<PLANES>();
    wgmma_fence();
    UNROLLED(p, C_PANELS) layers.g_out.backward(d_n, d_gate[p], p, true);
    wgmma_commit();
    wgmma_wait();
    fence_operand(d_n);
    z.backward(dx, d_n, layers.norm_in);
    UNROLLED(p, C_PANELS) stream.template put<ROWS>(dx[p], tile.rows(args.dx, p));
  });
}
