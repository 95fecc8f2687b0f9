// NEON with the dot product extension: thirty-two registers of four lanes.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace greenroom::neon {

constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
constexpr int kIntegerAccumulators = 16;
constexpr int kMinTilePanels = 1;
constexpr bool kHasPairDot = false;
constexpr bool kWidensBytes = false;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

inline Floats accumulate(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

inline Floats load_float16(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(from))));
}

inline Words look_up_bytes(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

inline Words upper_halves(Words pairs) { return pairs & 0xffff0000; }

template <int kBits>
inline Words byte_dot(Words sum, Words weights, Words inputs) {
  return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}

template <int kBits>
inline Words finish_byte_dot(Words sum) { return sum; }

}  // namespace greenroom::neon
