// Any machine: four lanes, which the compiler maps to what it has.
#pragma once

#include <cstdint>

namespace greenroom::portable {

constexpr char kPathName[] = "portable";
constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
constexpr int kMinTilePanels = 1;
constexpr bool kHasPairDot = false;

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

inline Words upper_halves(Words pairs) { return pairs & 0xffff0000; }

}  // namespace greenroom::portable
