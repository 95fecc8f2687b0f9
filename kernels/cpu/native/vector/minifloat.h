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

// The same holds of these lanes.
inline Floats widen_scales(ScaleType type, Words scales) {
  switch (type) {
    case ScaleType::kFloat32: return (Floats)scales;
    case ScaleType::kBFloat16: return (Floats)(scales & 0xffff0000);
    case ScaleType::kFloat16: return widen_minifloats<5, 10>(scales);
    case ScaleType::kE4M3: return widen_minifloats<4, 3>(scales);
    default: return max((Floats)(scales >> 24 << 23), broadcast(0x1p-127f));
  }
}

}  // namespace greenroom::KERNEL_PATH
