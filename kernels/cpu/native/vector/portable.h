// Any machine: four lanes, which the compiler maps to what it has.
#pragma once

#include <cstdint>
#include <cstring>

namespace greenroom::portable {

constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
constexpr int kIntegerAccumulators = 8;
constexpr int kMinTilePanels = 1;
constexpr bool kHasPairDot = false;
constexpr bool kWidensBytes = false;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// Fused where the hardware can, since a fused multiply-add in software is a hundred times slower.
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef __FP_FAST_FMAF
  for (int lane = 0; lane < kLanes; lane++) sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
#else
  return a * b + sum;
#endif
}

inline Floats accumulate(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

inline Floats load_float16(const void* from) {
  uint16_t __attribute__((vector_size(2 * kLanes))) halves;
  std::memcpy(&halves, from, sizeof halves);
  const Words bits = __builtin_convertvector(halves, Words), magnitudes = (bits & 0x7fff) << 13;
  const Words beyond_finite = (Words)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Floats)((Words)((Floats)magnitudes * 0x1p112f) | beyond_finite | bits >> 15 << 31);
}

[[gnu::noinline]] inline Words look_up_bytes(Words table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  Bytes found;
  for (int i = 0; i < 4 * kLanes; i++) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
  return (Words)found;
}

inline Words upper_halves(Words pairs) { return pairs & 0xffff0000; }

// In 16-bit lanes, which hold the sum of two products, and which every vector unit multiplies quickly.
template <int kBits>
inline Words byte_dot(Words sum, Words weights, Words inputs) {
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
  const auto odd_bytes = [](Words bytes) { return (Shorts)bytes >> 8; };
  const Shorts pairs = odd_bytes(weights) * odd_bytes(inputs) + odd_bytes(weights << 8) * odd_bytes(inputs << 8);
  return sum + (Words)(((Ints)pairs >> 16) + ((Ints)((Words)pairs << 16) >> 16));
}

template <int kBits>
inline Words finish_byte_dot(Words sum) { return sum; }

}  // namespace greenroom::portable
