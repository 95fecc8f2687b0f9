// AVX2 with FMA and F16C: sixteen registers of eight lanes.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace greenroom::avx2 {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
constexpr int kIntegerAccumulators = 10;
constexpr int kMinTilePanels = 1;
constexpr bool kHasPairDot = false;
constexpr bool kWidensBytes = true;  // vpmaddubsw would overflow, and the ways around that are slower than vpmaddwd.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

inline Floats load_float16(const void* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }

inline Words look_up_bytes(Words table, Words indices) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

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

// Nibbles' sums stay in 16 bits, since a group's total fits. Widened bytes' sums are 256 times too large.
template <int kBits>
inline Words byte_dot(Words sum, Words weights, Words inputs) {
  const __m256i w = (__m256i)weights, x = (__m256i)inputs;
  if constexpr (kBits == 4) {
    asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16(w, x)));
  } else {
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(w, x)));
  }
  return sum;
}

template <int kBits>
inline Words finish_byte_dot(Words sum) {
  if constexpr (kBits == 4) return (Words)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
  return (Words)_mm256_srai_epi32((__m256i)sum, 8);
}

}  // namespace greenroom::avx2
