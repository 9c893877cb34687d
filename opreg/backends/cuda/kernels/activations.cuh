// The activations, each as a value and a derivative.
// Constants: T, the dtype of x; and EXACT, for results that must round as torch's own kernels do.
#pragma once

inline float round_to_dtype(float value) { return round_to<T>(value); }

// If EXACT, these functions repeat torch's steps. Otherwise they take a third of the instructions, for an error of 2e-7.

inline float exponential(float x) { return EXACT ? expf(x) : fast_exp2(x * LOG2E); }

// x / d for d >= 1. `/` would branch for extreme exponents, which keeps a thread's elements from overlapping.
inline float quotient(float x, float d) {
  if (!EXACT) return x * fast_reciprocal(d);
  const float inverse = fast_reciprocal(d * 0.25f) * 0.25f;  // scaled, because the reciprocal flushes denormals
  const float first = x * inverse, refined = fmaf(-fmaf(d, first, -x), inverse, first);
  return refined == refined ? refined : first;
}

// (1 + tanh(x)) / 2. Written as a sigmoid it stays accurate where it is small, and the derivative multiplies it by x³.
inline float shifted_tanh(float x) {
  return EXACT ? fmaf(0.5f, tanhf(x), 0.5f) : fast_reciprocal(1.f + fast_exp2(x * -2.8853900817779268f));
}

inline float gaussian(float x) { return fast_exp2(-0.72134752044448170f * x * x); }  // exp(-x² / 2)

inline float normal_cdf(float x) {
  if (EXACT) return 0.5f * (1.f + erff(x * 0.70710678118654752f));
  // Abramowitz and Stegun's 7.1.26, with its coefficients halved and its argument scaled.
  const float t = fast_reciprocal(fmaf(fabsf(x), 0.23164189f, 1.f));
  const float series = fmaf(fmaf(fmaf(fmaf(0.53070271f, t, -0.72657601f), t, 0.71070687f), t, -0.14224837f), t, 0.12741480f);
  const float tail = series * t * gaussian(x);
  return x > 0.f ? 1.f - tail : tail;
}

struct Identity {
  static float value(float x) { return x; }
  static float derivative(float) { return 1.f; }
};

struct Relu {
  static float value(float x) { return x < 0.f ? 0.f : x; }
  static float derivative(float x) { return !(x <= 0.f); }  // 1 at NaN, as in torch
};

struct Relu2 {
  static float value(float x) { return Relu::value(x) * Relu::value(x); }
  static float derivative(float x) { return 2.f * Relu::value(x); }
};

struct Sigmoid {
  static float value(float x) { return quotient(1.f, 1.f + exponential(-x)); }
  static float derivative(float x) { return value(x) * (1.f - value(x)); }
};

struct Silu {
  static float value(float x) { return quotient(x, 1.f + exponential(-x)); }
  static float derivative(float x) { return Sigmoid::value(x) * fmaf(x, 1.f - Sigmoid::value(x), 1.f); }
};

struct Gelu {
  static float value(float x) { return x * normal_cdf(x); }
  static float derivative(float x) { return fmaf(x * 0.39894228040143268f, gaussian(x), normal_cdf(x)); }
};

struct GeluTanh {
  static constexpr float K = 0.79788456080286536f, C = 0.044715f;
  static float cdf(float x) { return shifted_tanh(K * fmaf(C, x * x * x, x)); }
  static float value(float x) { return x * cdf(x); }
  static float derivative(float x) {
    // Without the clamp, a large x would overflow where the tanh has saturated, and give infinity times zero.
    const float p = cdf(x), bounded = fminf(fmaxf(x, -10.f), 10.f);
    return fmaf(bounded * fmaf(-p, p, p), fmaf(6 * K * C * bounded, bounded, 2 * K), p);
  }
};

// N values of T. In half precision one instruction adds or multiplies a pair of them, and rounds as a trip through float32 would.
template <int N> struct Rounded : Vec<T, N> {
  // `function` of each value, in float32.
  template <class Function> Rounded map(Function function) const {
    float results[N];
    UNROLLED(i, N) results[i] = function((*this)[i]);
    return {rounded<T>(results)};
  }
  Rounded filled(float value) const { return map([=](float) { return value; }); }
  Rounded fma(Rounded factor, Rounded term) const {
    UNROLLED(w, sizeof(term) / 4) term.words[w] = fma_bits(T{}, this->words[w], factor.words[w], term.words[w]);
    return term;
  }
  Rounded operator*(Rounded other) const { return fma(other, filled(-0.f)); }
  Rounded operator+(Rounded other) const { return fma(filled(1.f), other); }
  Rounded operator*(float factor) const { return map([=](float value) { return value * factor; }); }
};

// transformers' two forms of tanh GELU, which round after every step. Their values come from `stepwise_gelu`.
struct GeluNew : GeluTanh {
  template <class V> static V inner(V x) { return (x + x * x * x * C) * K; }
};
struct GeluFast : GeluTanh {
  template <class V> static V inner(V x) { return x * K * (x * C * x + x.filled(1.f)); }
};

// A tanh whose sum with 1 rounds as `tanhf`'s does. The short form takes a third of the instructions. It agrees on every
// bfloat16 even with the largest errors that PTX allows ex2 and rcp, but ten float16 values are too near a tie for that.
inline float stepwise_tanh(float x) {
  return same_type<T, bfloat16> ? fmaf(fast_reciprocal(1.f + fast_exp2(x * (2 * LOG2E))), -2.f, 1.f) : tanhf(x);
}

// Halving is exact, so it may move between factors.
template <class Form, class U, int N> Vec<U, N> stepwise_gelu(Vec<U, N> vec) {
  const Rounded<N> x = {vec}, one_half = x.filled(0.5f);
  return x * Form::inner(x).map(stepwise_tanh).fma(one_half, one_half);
}
