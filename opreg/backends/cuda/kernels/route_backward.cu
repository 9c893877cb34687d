// The gradient of each token's logits. The weights are computed again, which leaves the forward's free to be changed in
// place.
//
// Constants: those of routing.cuh.

#include "routing.cuh"
#include "vectors.cuh"

// A `[tokens, top_k]` tensor.
template <class E> struct Choices {
  const E* data;
  i64 strides[2];

  Vector<OperandType<E, false>> of(const Token& token) const { return {data + token.index * strides[0], strides[1]}; }
};

struct Args {
  Logits logits;
  Choices<float> grad;
  Choices<i64> experts;
  T* d_logits;
  i64 top_k;
  float scale;
};

KERNEL(THREADS) route_backward(const __grid_constant__ Args args) {
  const Token token(args.logits);
  T* const d_row = args.d_logits + token.index * token.width;
  const auto write = [&](int expert, float value, bool in_bounds) {
    const float values[] = {value};
    store<true>(d_row, expert, 1, rounded<T>(values), in_bounds);
  };
  pdl_wait(token.row);
  if (token.index >= args.logits.tokens) return;

  const int k = token_lane() < args.top_k ? token_lane() : 0;
  const i64 expert = args.experts.of(token).index(k);
  const float grad = args.grad.of(token).number(k, 0.f) * args.scale;
  const bool has_expert = token_lane() < args.top_k && u64(expert) < u64(token.width);
  const float logit = token.logit(expert, has_expert);
  const Weighting weight_of(token, logit, has_expert);
  const float weight = weight_of(logit);
  const float mean_grad = SIGMOID && !NORMALIZE ? 0.f : warp_sum<TOKEN_LANES>(has_expert ? weight * grad : 0.f);

  // The row is written as if no expert were chosen, and then the chosen ones' elements once more.
  for (int other = token_lane(); other < token.width; other += TOKEN_LANES) {
    write(other, ALL_LOGITS_COUNT ? weight_of(token.logit(other)) * -mean_grad : 0.f, true);
  }
  __syncwarp();
  write(expert, weight * (grad - mean_grad) * (SIGMOID ? Sigmoid::value(-logit) : 1.f), has_expert);
}
