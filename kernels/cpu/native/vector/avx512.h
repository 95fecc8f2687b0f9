// AVX-512 with BF16: thirty-two registers of sixteen lanes, and a dot product of bfloat16 pairs.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>

namespace greenroom::avx512 {

constexpr char kPathName[] = "avx512";
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
constexpr int kMinTilePanels = 2;  // With one, there would be a load for every multiply-add.
constexpr bool kHasPairDot = true;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

#ifndef EMULATE_AVX512

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

inline Floats pair_dot(Words a, Words b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

#else  // Stand-ins for the only two intrinsics, so that a machine without them can test the rest of this path.

[[gnu::noinline]] inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  for (int lane = 0; lane < kLanes; lane++) sum[lane] = std::fma(a[lane], b[lane], sum[lane]);
  return sum;
}

// VDPBF16PS adds the upper pair's product first, and treats subnormals as zero.
[[gnu::noinline]] inline Floats pair_dot(Words a, Words b, Floats sum) {
  const auto flushed = [](Words x) { return (Floats)((x & 0x7f800000) == 0 ? x & 0x80000000 : x); };
  sum = multiply_add(flushed(a & 0xffff0000), flushed(b & 0xffff0000), flushed((Words)sum));
  return flushed((Words)multiply_add(flushed(a << 16), flushed(b << 16), flushed((Words)sum)));
}

#endif

inline Floats accumulate(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

inline Words upper_halves(Words pairs) { return pairs & 0xffff0000; }

}  // namespace greenroom::avx512
