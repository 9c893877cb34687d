// The triangle update's first step: from x to the planes of a and b, padding included.
//
// Constants: those of triangle.cuh.

#include "triangle.cuh"

struct Args { Inputs inputs; };

KERNEL(THREADS, 1) triangle_project_in(const __grid_constant__ Args args) {
  auto source = [&](const Tile& tile, int item) { return tile.rows(args.inputs.x, item); };
  for_tiles<LayersIn, C_PANELS>(args.inputs, source, [&](const LayersIn& layers, auto& stream, const Tile& tile) {
    const float mask[] = {tile.mask(0), tile.mask(1)};
    Fragment n[C_PANELS];
    Normalized<C>::take<ROWS>(stream, 0, tile).affine(n, layers.norm_in);
    UNROLLED(p, AB_PANELS) {
      const Gated gated(layers.matrices, layers.biases, n, n, p);
      const Fragment result = round_panel(0, [&](int i) { return gated.gate[i] * mask[i / 2 % 2] * gated.value[i]; });
      stream.template put<PLANES>(result, tile.planes(args.inputs.operands, 0, 2 * D, p));
    }
  });
}
