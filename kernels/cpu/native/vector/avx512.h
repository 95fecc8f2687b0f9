// AVX-512 with BF16, VNNI and VBMI: thirty-two registers of sixteen lanes, dot products of bfloat16 pairs and of bytes,
// and tables.
#pragma once

#include <immintrin.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "layout.h"

namespace greenroom::avx512 {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
constexpr int kIntegerAccumulators = 16;
constexpr int kMinTilePanels = 2;  // With one, there would be a load for every multiply-add.
constexpr bool kHasPairDot = true;
constexpr bool kWidensBytes = false;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

#ifndef EMULATE_AVX512

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

inline Floats pair_dot(Words a, Words b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

inline Words narrow(Floats first, Floats second) { return (Words)_mm512_cvtne2ps_pbh(second, first); }

inline Words quad_dot(Words sum, Words unsigned_bytes, Words signed_bytes) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

inline Floats load_float16(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)from));
}

inline Words look_up_bytes(Words table, Words indices) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

// These two take an index modulo the table's size, which is 128 bytes or 32 shorts.
inline Words look_up_bytes(Words first, Words second, Words indices) {
  return (Words)_mm512_permutex2var_epi8((__m512i)first, (__m512i)indices, (__m512i)second);
}

inline Words look_up_shorts(Words table, Words indices) {
  return (Words)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

// Makes shorts of the even (0) or odd (1) bytes of `low` and of `high`.
inline Words join_bytes(Words low, Words high, int odd) {
  constexpr __mmask64 kEven = 0x5555555555555555;
  const __m512i swap = _mm512_set4_epi32(0x0e0f0c0d, 0x0a0b0809, 0x06070405, 0x02030001);
  if (odd) return (Words)_mm512_mask_shuffle_epi8((__m512i)high, kEven, (__m512i)low, swap);
  return (Words)_mm512_mask_shuffle_epi8((__m512i)low, ~kEven, (__m512i)high, swap);
}

#else  // Stand-ins for the intrinsics, so that a machine without them can test the rest of this path.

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

[[gnu::noinline]] inline Words narrow(Floats first, Floats second) {
  BFloat16 halves[2 * kLanes];
  for (int lane = 0; lane < kLanes; lane++)
    halves[lane] = BFloat16(first[lane]), halves[kLanes + lane] = BFloat16(second[lane]);
  return std::bit_cast<Words>(halves);
}

[[gnu::noinline]] inline Words quad_dot(Words sum, Words unsigned_bytes, Words signed_bytes) {
  for (int lane = 0; lane < kLanes; lane++) {
    for (int bit = 0; bit < 32; bit += 8) {
      sum[lane] += uint8_t(unsigned_bytes[lane] >> bit) * int8_t(signed_bytes[lane] >> bit);
    }
  }
  return sum;
}

[[gnu::noinline]] inline Floats load_float16(const void* from) {
  Floats numbers;
  for (int lane = 0; lane < kLanes; lane++) numbers[lane] = float(static_cast<const Float16*>(from)[lane]);
  return numbers;
}

template <class Entry, int kEntries>
[[gnu::noinline]] Words look_up(std::array<Words, 2> table, Words indices) {
  const auto entries = std::bit_cast<std::array<Entry, sizeof table / sizeof(Entry)>>(table);
  auto found = std::bit_cast<std::array<Entry, sizeof indices / sizeof(Entry)>>(indices);
  for (Entry& entry : found) entry = entries[entry % kEntries];
  return std::bit_cast<Words>(found);
}

inline Words look_up_bytes(Words table, Words indices) { return look_up<uint8_t, 16>({table}, indices); }
inline Words look_up_bytes(Words first, Words second, Words indices) {
  return look_up<uint8_t, 128>({first, second}, indices);
}
inline Words look_up_shorts(Words table, Words indices) { return look_up<uint16_t, 32>({table}, indices); }

inline Words join_bytes(Words low, Words high, int odd) {
  return (low >> 8 * odd & 0x00ff00ff) | (high << 8 * !odd & 0xff00ff00);
}

#endif

inline Floats accumulate(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

inline Words upper_halves(Words pairs) { return pairs & 0xffff0000; }

template <int kBits>
inline Words byte_dot(Words sum, Words weights, Words inputs) {
  return quad_dot(sum, kBits == 4 ? weights : weights ^ 0x80808080, inputs);
}

template <int kBits>
inline Words finish_byte_dot(Words sum) { return sum; }

}  // namespace greenroom::avx512
