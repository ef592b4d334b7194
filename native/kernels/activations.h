// Activation functions, all built on our own `exp`.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

inline F32 sigmoid(F32 x) { return splat(1) / (splat(1) + exp(splat(0) - x)); }
// `exp` stops growing at 88, so the numerator must too.
inline F32 silu(F32 x) { return max(splat(-88), x) / (splat(1) + exp(splat(0) - x)); }

// x * Phi(x), by formula 7.1.26 of Abramowitz and Stegun, whose erf is within 1.5e-7.
inline F32 gelu(F32 x) {
  const F32 z = abs(x) * splat(0.70710678f), t = splat(1) / fma(z, splat(0.3275911f), splat(1));
  F32 series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  const F32 tail = splat(0.5f) * series * t * exp(splat(0) - z * z);
  return x * if_greater(x, splat(0), splat(1) - tail, tail);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
inline F32 gelu_tanh(F32 x) {
  return x * sigmoid(splat(1.59576912f) * x * fma(splat(0.044715f) * x, x, splat(1)));
}

// log(1 + e^x) = max(x, 0) + 2 atanh(s), where s = e / (2 + e) is at most 1/3 for e = e^-|x|.
inline F32 softplus(F32 x) {
  const F32 e = exp(splat(0) - abs(x)), s = e / (splat(2) + e);
  F32 series = splat(1.0f / 15);
  for (int odd = 13; odd > 0; odd -= 2) series = fma(series, s * s, splat(1.0f / float(odd)));
  return fma(s + s, series, max(splat(0), x));
}

// Near zero, 1 - e^-2|x| would lose its digits, so the Taylor series takes over there.
inline F32 tanh(F32 x) {
  const F32 e = exp(splat(-2) * abs(x)), far = (splat(1) - e) / (splat(1) + e);
  F32 series = splat(62.0f / 2835);
  for (const float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = fma(series, x * x, splat(term));
  }
  return if_greater(abs(x), splat(0.3f), if_greater(x, splat(0), far, splat(0) - far), x * series);
}

inline F32 clamped_swiglu(ClampedSwiglu form, F32 gate, F32 up) {
  const F32 limit = splat(form.limit), g = min(limit, gate);
  return (min(limit, max(splat(0) - limit, up)) + splat(1)) * (g * sigmoid(g * splat(form.alpha)));
}

inline F32 activate(Activation function, F32 x) {
  switch (function) {
    case Activation::kSilu:
      return silu(x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    case Activation::kRelu:
      return max(splat(0), x);
    case Activation::kRelu2:
      return max(splat(0), x) * max(splat(0), x);
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kTanh:
      return tanh(x);
  }
  return x;
}

// A gated product activates every vector of its results, so the usual gate takes neither a call
// nor a jump through `activate`'s table.
[[gnu::always_inline]] inline F32 activate_gate(Activation function, F32 x) {
  return function == Activation::kSilu ? silu(x) : activate(function, x);
}

}  // namespace treadle::TREADLE_ISA
