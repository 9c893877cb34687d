// The triangle update's last step: from x and the planes of the sums to the result. Normalising x again saves writing it,
// or the gate.
//
// Constants: those of triangle.cuh.

#include "triangle.cuh"

struct Args {
  Inputs inputs;
  T* y;
};

KERNEL(THREADS, 1) triangle_project_out(const __grid_constant__ Args args) {
  auto source = [&](const Tile& tile, int item) {
    return item < C_PANELS ? tile.rows(args.inputs.x, item) : tile.planes(args.inputs.sums, 0, D, item - C_PANELS);
  };
  for_tiles<LayersOut, C_PANELS + D_PANELS>(args.inputs, source, [&](const LayersOut& layers, auto& stream, const Tile& tile) {
    Fragment n[C_PANELS], m[D_PANELS];
    Normalized<C>::take<ROWS>(stream, 0, tile).affine(n, layers.norm_in);
    Normalized<D>::take<PLANES>(stream, C_PANELS, tile).affine(m, layers.norm_out);
    UNROLLED(p, C_PANELS) {
      const Gated gated(layers.matrices, layers.biases, m, n, p);
      stream.template put<ROWS>(round_panel(0, [&](int i) { return gated.gate[i] * gated.value[i]; }), tile.rows(args.y, p));
    }
  });
}
