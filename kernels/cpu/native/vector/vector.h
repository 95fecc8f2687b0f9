// The vector layer. A path's header gives the width, how many registers may hold sums, and the instructions that
// plain C++ can't ask for. The rest is built here, on the compiler's vector types.
//
// byte_dot adds to each word of a sum the products of four weights and four inputs, all bytes. A path may keep that sum
// in any form that finish_byte_dot turns into an int32, and may add a constant to all the weights.
//
// look_up_bytes(table, indices) takes indices below 16, and a table that repeats every 16 bytes.
#pragma once

#include <cstring>
#include <initializer_list>
#include <utility>

#include KERNEL_PATH_HEADER
#include "layout.h"

namespace greenroom::KERNEL_PATH {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504088896341f;

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// Into the second-level cache, which can wait for more lines at once than the first. GCC drops a call to this as
// having no effect, unless it has inlined it first.
[[gnu::always_inline]] inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

inline Floats broadcast(float value) { return value - Floats{}; }

// The compiler would choose the integer broadcast, with which the integer kernels are slower on Zen 3.
inline Words broadcast_word(const void* from) {
#if defined(__AVX2__) && !defined(EMULATE_AVX512)
  Words words;
  asm("vbroadcastss %1, %0" : "=v"(words) : "m"(*static_cast<const char(*)[4]>(from)));
  return words;
#else
  return Words{} + load<uint32_t>(from);
#endif
}

// These two touch at most `count` floats, so that a loop's tail can run the same code as its body.
inline Floats load_up_to(int count, const float* from, float filler = 0) {
  if (count >= kLanes) [[likely]] return load(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane < count ? from[lane] : filler;
  return load(lanes);
}

inline void store_up_to(int count, float* to, Floats vector) {
  if (count >= kLanes) [[likely]] return store(to, vector);
  float lanes[kLanes];
  store(lanes, vector);
  for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

// Calls work(first, count) for each vector of so many floats. Only the last call's count isn't a constant.
template <class Work>
[[gnu::always_inline]] inline void for_each_vector(int floats, Work work) {
  int first = 0;
  for (; first + kLanes <= floats; first += kLanes) work(first, kLanes);
  if (first < floats) work(first, floats - first);
}

// The first (0) or second (1) bfloat16 of each word, as floats.
inline Floats widen(Words pairs, int half) { return (Floats)(half == 0 ? pairs << 16 : upper_halves(pairs)); }

// If either is NaN, this gives `b`.
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

// The vector whose lanes are lane_at(0), lane_at(1) and so on. The compiler finds the shuffle.
template <class LaneAt>
inline Floats from_lanes(LaneAt lane_at) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Floats{lane_at(kLane)...};
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance>
inline Floats partners(Floats vector) {
  return from_lanes([&](int lane) { return vector[lane ^ kDistance]; });
}

// The first (0) or second (1) half of a[0], b[0], a[1], b[1] and so on.
template <int kHalf>
inline Floats interleave(Floats a, Floats b) {
  return from_lanes([&](int lane) { return (lane % 2 ? b : a)[(kHalf * kLanes + lane) / 2]; });
}

// Combines the lanes as a balanced tree, which is always the same one.
template <int kDistance = kLanes / 2, class Combine>
inline float reduce(Floats vector, Combine combine) {
  if constexpr (kDistance == 0) {
    return vector[0];
  } else {
    return reduce<kDistance / 2>(combine(vector, partners<kDistance>(vector)), combine);
  }
}

inline float sum_of(Floats vector) { return reduce(vector, [](Floats a, Floats b) { return a + b; }); }
inline float max_of(Floats vector) { return reduce(vector, [](Floats a, Floats b) { return max(a, b); }); }

// Two to the power of x, for x of at most 127. It is exactly 1 at 0, exactly 0 from -127 down, and NaN for NaN.
// It is as exact as a `Result` can hold.
template <class Result = float>
inline Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves x's nearest integer, biased, in the low bits.
  x = max(broadcast(-127), x);
  const Floats rounded = x + kRounder, fraction = x - (rounded - kRounder);
  // Minimax polynomials on [-0.5, 0.5]. The short one is good to 0.0001, and the long one to about the last bit.
  const auto polynomial = [&](float leading, auto... coefficients) {
    Floats sum = broadcast(leading);
    ((sum = multiply_add(sum, fraction, broadcast(coefficients))), ...);
    return sum;
  };
  const Floats power = sizeof(Result) < sizeof(float)
                           ? polynomial(0.05500894f, 0.24221106f, 0.69328294f, 1.f)
                           : polynomial(0.0013264727f, 0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.f);
  return power * (Floats)((Words)rounded << 23);
}

}  // namespace greenroom::KERNEL_PATH
