// Activation functions, on vectors. Each gives NaN for NaN.
#pragma once

#include "operations/core.h"
#include "vector/vector.h"

namespace greenroom::KERNEL_PATH {

inline Floats exp_of_negative(Floats x) { return exp2(-max(broadcast(-127), x * kLog2E)); }

inline Floats sigmoid(Floats x) { return 1 / (1 + exp_of_negative(x)); }

inline Floats silu(Floats x) { return x / (1 + exp_of_negative(x)); }

// x times the normal distribution's function, by formula 7.1.26 of Abramowitz and Stegun.
inline Floats gelu(Floats x) {
  const Floats z = max(-x, x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  Floats series = broadcast(1.061405429f);
  for (const float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, broadcast(coefficient));
  }
  const Floats tail = 0.5f * series * t * exp_of_negative(z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

[[gnu::always_inline]] inline Floats activate(Activation kind, Floats x) {
  switch (kind) {
    case Activation::kSilu: return silu(x);
    case Activation::kGeluTanh: return x / (1 + exp_of_negative(1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::kGelu: return gelu(x);
    case Activation::kRelu: return max(Floats{}, x);
    case Activation::kRelu2: return max(Floats{}, x) * max(Floats{}, x);
    default: return sigmoid(x);
  }
}

// Each number becomes limit * tanh(number / limit).
inline void cap(float* numbers, int count, float limit) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats decay = exp_of_negative(load_up_to(count - i, numbers + i) * (2 / limit));
    store_up_to(count - i, numbers + i, (1 - decay) / (1 + decay) * limit);
  }
}

}  // namespace greenroom::KERNEL_PATH
