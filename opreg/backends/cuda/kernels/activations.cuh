// Each activation is a value and a slope. Values follow torch's own kernels step for step, with the precise expf,
// tanhf, erff and division, so that they round as torch's do. Memory is still what limits them.
// Constants: T, the dtype of x.
#pragma once

inline float r(float value) { return round_to<T>(value); }

struct Identity {
  static float value(float x) { return x; }
  static float slope(float) { return 1.f; }
};

struct Relu {
  static float value(float x) { return x < 0.f ? 0.f : x; }
  static float slope(float x) { return x > 0.f; }
};

struct Sigmoid {
  static float value(float x) { return 1.f / (1.f + expf(-x)); }
  static float slope(float x) { return value(x) * (1.f - value(x)); }
};

struct Silu {
  static float value(float x) { return x / (1.f + expf(-x)); }
  static float slope(float x) {
    const float sigmoid = __fdividef(1.f, 1.f + expf(-x));
    return sigmoid * fmaf(x, 1.f - sigmoid, 1.f);
  }
};

struct Gelu {
  static float twice_cdf(float x) { return 1.f + erff(x * 0.70710678118654752f); }
  static float value(float x) { return x * 0.5f * twice_cdf(x); }
  static float slope(float x) { return fmaf(x * 0.39894228040143268f, fast_exp2(-0.72134752044448170f * x * x), 0.5f * twice_cdf(x)); }
};

struct GeluTanh {
  static constexpr float K = 0.79788456080286536f, C = 0.044715f;
  static float tanh_term(float x) { return tanhf(K * fmaf(C, x * x * x, x)); }
  static float value(float x) { return 0.5f * x * (1.f + tanh_term(x)); }
  static float slope(float x) {
    // Where the tanh has saturated, a large x would overflow and meet a zero.
    const float t = tanh_term(x), bounded = fminf(fmaxf(x, -10.f), 10.f);
    return fmaf(bounded * fmaf(-t, t, 1.f), fmaf(1.5f * K * C * bounded, bounded, 0.5f * K), fmaf(0.5f, t, 0.5f));
  }
};

// transformers' two forms of it, which round after every step.
template <class Inner> struct Stepwise : GeluTanh {
  static float value(float x) { return r(0.5f * x) * r(1.f + r(tanhf(Inner::inner(x)))); }
};
struct GeluNew : Stepwise<GeluNew> {
  static float inner(float x) { return r(K * r(x + r(C * r(r(x * x) * x)))); }
};
struct GeluFast : Stepwise<GeluFast> {
  static float inner(float x) { return r(r(K * x) * r(1.f + r(r(C * x) * x))); }
};
