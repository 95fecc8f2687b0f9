// AVX2 with FMA: sixteen registers of eight lanes.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace greenroom::avx2 {

constexpr char kPathName[] = "avx2";
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
constexpr int kMinTilePanels = 1;
constexpr bool kHasPairDot = false;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

// A tile needs fifteen registers. Given intrinsics for these two, GCC reorders the multiply-adds, keeps the mask in the
// sixteenth, and spills sums, which costs a quarter of the speed.

inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

inline Words upper_halves(Words pairs) {
  static constexpr Words kMask = Words{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kMask));
  return pairs;
}

}  // namespace greenroom::avx2
