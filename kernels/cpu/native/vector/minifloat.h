// Narrow floating-point numbers as float32. No step makes a subnormal float32, on which some processors stall.
#pragma once

#include "vector/vector.h"

namespace greenroom::KERNEL_PATH {

// Each lane has a finite number in its top bits, and anything below those.
template <int kExponentBits, int kMantissaBits>
inline Floats widen_minifloats(Words numbers) {
  constexpr uint32_t kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr uint32_t kMagnitude = ((1u << (kExponentBits + kMantissaBits)) - 1) << (23 - kMantissaBits);
  constexpr float kLeastNormal = 1.f / (1 << (kBias - 1));
  // A subnormal gains a leading one here. Taking that back makes it smaller, and makes any other number larger.
  const Floats if_normal = (Floats)((numbers >> (8 - kExponentBits) & kMagnitude) + ((127 - kBias) << 23));
  const Floats if_subnormal = multiply_add(if_normal, broadcast(2), broadcast(-kLeastNormal));
  return (Floats)((Words)(if_subnormal < if_normal ? if_subnormal : if_normal) | (numbers & 0x80000000));
}

// Calls work(widen), where `widen` takes lanes like those, of this type.
template <class Work>
[[gnu::always_inline]] inline auto with_widener(ScaleType type, Work work) {
  switch (type) {
    case ScaleType::kFloat32: return work([](Words scales) { return (Floats)scales; });
    case ScaleType::kBFloat16: return work([](Words scales) { return widen(scales, 1); });
    case ScaleType::kFloat16: return work([](Words scales) { return widen_minifloats<5, 10>(scales); });
    case ScaleType::kE4M3: return work([](Words scales) { return widen_minifloats<4, 3>(scales); });
    default: return work([](Words scales) { return max((Floats)(scales >> 24 << 23), broadcast(0x1p-127f)); });
  }
}

inline float widen_scale(ScaleType type, uint32_t top_bits) {
  return with_widener(type, [&](auto widen) { return float{widen(Words{} + top_bits)[0]}; });
}

}  // namespace greenroom::KERNEL_PATH
