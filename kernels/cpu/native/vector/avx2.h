// AVX2 with FMA: sixteen registers of eight lanes.
#pragma once

#include <immintrin.h>

namespace greenroom::avx2 {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
constexpr int kMinTilePanels = 1;
constexpr bool kHasPairDot = false;

using Floats = float __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

}  // namespace greenroom::avx2
