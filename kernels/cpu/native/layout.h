// How numbers lie in memory. Every kernel path shares these layouts.
#pragma once

#include <bit>
#include <cstdint>

namespace greenroom {

enum class Precision { kBFloat16, kFloat16, kFloat32 };

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  // Rounds to the nearest, ties to even, and keeps a NaN a NaN.
  explicit BFloat16(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    bits = (value != value ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1)) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Calls work.operator()<T>() with the type that weights or KV of this precision are stored in.
template <class Work>
void with_stored_type(Precision precision, Work work) {
  precision == Precision::kBFloat16 ? work.template operator()<BFloat16>() : work.template operator()<float>();
}

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// A matrix is a run of panels, each of which holds 16 outputs. A panel is a run of 64-byte lines, and a line holds
// one 32-bit word for each output: one input's float32 weight, or two neighbouring inputs' bfloat16 weights.
constexpr int kPanelOutputs = 16;
constexpr int kLineBytes = 64;
constexpr int kMaxTilePanels = 4;  // Matrices are padded with zeros to a multiple of this many panels.
template <class T>
constexpr int kLineInputs = 4 / sizeof(T);
template <class T>
constexpr int kLineElements = kLineBytes / sizeof(T);

template <class T>
constexpr int64_t packed_index(int64_t output, int64_t input, int64_t inputs) {
  const int64_t line = output / kPanelOutputs * ceil_div(inputs, kLineInputs<T>) + input / kLineInputs<T>;
  return line * kLineElements<T> + output % kPanelOutputs * kLineInputs<T> + input % kLineInputs<T>;
}

struct Matrix {
  void* data;
  Precision precision;
  int outputs, inputs;
};

// Rows of float32, which may be some of the columns of wider rows.
struct Activations {
  float* data;
  int64_t stride;
  int width;

  float* operator[](int64_t row) const { return data + row * stride; }
};

constexpr int kPageTokens = kPanelOutputs;

// One layer's part of every KV page. Each head has its values, as [token][dim], and then its keys, as one panel
// whose outputs are the page's tokens. Values come first so that a vector load may run past their end.
struct KVPages {
  void* data;
  Precision precision;
  int64_t page_stride;
  int group, heads, head_dim;

  template <class T>
  T* values(int64_t page, int head) const {
    return static_cast<T*>(data) + page * page_stride + int64_t{head} * 2 * kPageTokens * head_dim;
  }

  template <class T>
  T* keys(int64_t page, int head) const {
    return values<T>(page, head) + kPageTokens * head_dim;
  }
};

}  // namespace greenroom
