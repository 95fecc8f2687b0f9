// The 64 numbers that are quantized together, whether they are a row's inputs or an output's weights.
#pragma once

#include "vector/vector.h"

namespace greenroom::KERNEL_PATH {

struct Group {
  static constexpr int kVectors = kGroupInputs / kLanes;
  static constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

  Floats parts[kVectors];

  // Numbers beyond `count` are zeros.
  Group(const float* from, int count) {
    for (int v = 0; v < kVectors; v++) parts[v] = load_up_to(count - v * kLanes, from + v * kLanes);
  }

  // The Hadamard transform, which multiplies by 64 if it is done twice. Done to both sides, it keeps a dot product
  // and spreads an outlier over the whole group, where it would otherwise use up the range.
  void rotate() {
    for (Floats& part : parts) part = rotate_lanes(part);
    for (int distance = 1; distance < kVectors; distance *= 2) {
      for (int v = 0; v < kVectors; v++) {
        if (v & distance) continue;
        const Floats low = parts[v], high = parts[v + distance];
        parts[v] = low + high, parts[v + distance] = low - high;
      }
    }
  }

  // The greatest of the numbers times `sign`.
  float peak(float sign) const {
    Floats peaks = parts[0] * sign;
    for (const Floats& part : parts) peaks = max(peaks, part * sign);
    return max_of(peaks);
  }

  // Rounds each number to a byte. Number i goes to byte i / 16 of word i % 16, which takes no shuffle.
  void to_bytes(uint32_t* words) const {
    for (int v = 0; v < kVectors / 4; v++) {
      Words bytes = {};
      for (int byte = 0; byte < 4; byte++) {
        bytes |= ((Words)(parts[byte * kVectors / 4 + v] + kRounder) & 0xff) << 8 * byte;
      }
      std::memcpy(words + v * kLanes, &bytes, sizeof bytes);
    }
  }

 private:
  template <int kDistance = 1>
  static Floats rotate_lanes(Floats part) {
    const Floats signs = from_lanes([](int lane) { return lane & kDistance ? -1.f : 1.f; });
    part = multiply_add(part, signs, partners<kDistance>(part));
    if constexpr (2 * kDistance < kLanes) return rotate_lanes<2 * kDistance>(part);
    return part;
  }
};

}  // namespace greenroom::KERNEL_PATH
