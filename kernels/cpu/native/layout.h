// How numbers lie in memory. Every kernel path shares these layouts.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace greenroom {

enum class Precision { kBFloat16, kFloat16, kFloat32, kInt8, kInt4, kLossless, kCoded };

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

struct Float16 {
  uint16_t bits;

  explicit operator float() const {
    const uint32_t sign = uint32_t{bits} >> 15 << 31, magnitude = (bits & 0x7fffu) << 13;
    if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | magnitude | 0x7f800000);
    return std::bit_cast<float>(sign | magnitude) * 0x1p112f;  // Corrects the exponent's bias, for subnormals too.
  }
};

// Calls work.operator()<T>() with the type that floating-point weights or KV are stored in.
template <class Work>
void with_stored_type(Precision precision, Work work) {
  precision == Precision::kBFloat16 ? work.template operator()<BFloat16>() : work.template operator()<float>();
}

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// A matrix is a run of panels, each of which holds 16 outputs. A panel is a run of 64-byte lines, and a line holds
// one 32-bit word for each output: one input's float32 weight, or two neighbouring inputs' bfloat16 weights. A line
// of float16 has one input's weights and then the next one's, which is how they are widened.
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
  if (std::is_same_v<T, Float16>) return line * kLineElements<T> + input % 2 * kPanelOutputs + output % kPanelOutputs;
  return line * kLineElements<T> + output % kPanelOutputs * kLineInputs<T> + input % kLineInputs<T>;
}

constexpr int kGroupInputs = 64;
constexpr int kGroupWords = kGroupInputs / 4;

// A quantized panel is a run of these blocks, each for one group of inputs. They hold the weights after Group::rotate
// and over 64, each as its output's scale times a small signed integer, plus its output's offset.
template <int kBits>
struct Quantized {
  static constexpr int kLines = kGroupWords * kBits / 8;
  static constexpr uint32_t kZero = kBits == 4 ? 8 : 0;  // Nibbles are stored unsigned, and bytes signed.

  uint32_t lines[kLines][kPanelOutputs];  // Word w of Group::to_bytes is part w / kLines of line w % kLines.
  uint32_t header[kPanelOutputs];         // The scale and then the offset, in bfloat16.

  template <class Word>
  static Word bytes_of(Word word, int part) {
    return kBits == 4 ? word >> 4 * part & 0x0f0f0f0f : word;
  }

  float weight(int output, int input) const {
    const int word = input % kGroupWords;
    const int8_t level = (bytes_of(lines[word % kLines][output], word / kLines) >> input / kGroupWords * 8) - kZero;
    return std::bit_cast<float>(header[output] << 16) * level + std::bit_cast<float>(header[output] & 0xffff0000);
  }
};

// One line of a panel of bfloat16 weights in 12 bits each. A weight keeps its sign and its low byte. The rest of its
// high byte is its output's base plus 3 bits, which spans a factor of 65,536. The few weights outside that are
// exceptions.
//
// A panel is a header, then three lines for each four of bfloat16, and then room for the exceptions, as input << 16 |
// weight. An exception's place among the others holds the base alone.
struct Lossless {
  static constexpr int kBlockInputs = 8, kBlockLines = 3, kMaxInputs = 1 << 16;
  static constexpr uint32_t kBase = 0x7f007f00, kCount = 0xff;  // In the header.
  static constexpr uint32_t kLowBytes = 0x00ff00ff;
  static constexpr uint32_t kHighBits = 0x87008700;  // Turned by 4, 8 and 12, it fills the rest of a word.

  uint32_t words[kPanelOutputs];

  static int64_t first_exception(int inputs) { return 1 + ceil_div(inputs, kBlockInputs) * kBlockLines; }
  static int max_exceptions(int inputs) { return 6 + inputs / 512; }

  // The word that a block's line of bfloat16 would hold.
  template <class Word>
  static Word unpack(Word base, Word low_bytes, Word high_bits, int line) {
    const Word turned = line == 0 ? high_bits : high_bits << 4 * line | high_bits >> (32 - 4 * line);
    return ((turned & kHighBits) | (low_bytes >> line % 2 * 8 & kLowBytes)) + base;
  }
};

template <class T>
int64_t panel_lines(int inputs) {
  if constexpr (std::is_same_v<T, Lossless>) {
    return T::first_exception(inputs) + T::max_exceptions(inputs);
  } else if constexpr (sizeof(T) > kLineBytes) {
    return ceil_div(inputs, kGroupInputs) * sizeof(T) / kLineBytes;
  } else {
    return ceil_div(inputs, kLineInputs<T>);
  }
}

// Calls work.operator()<T>() with the type that a matrix of this precision is an array of. It isn't coded.
template <class Work>
void with_matrix_type(Precision precision, Work work) {
  if (precision == Precision::kInt8) return work.template operator()<Quantized<8>>();
  if (precision == Precision::kInt4) return work.template operator()<Quantized<4>>();
  if (precision == Precision::kLossless) return work.template operator()<Lossless>();
  if (precision == Precision::kFloat16) return work.template operator()<Float16>();
  with_stored_type(precision, work);
}

enum class Element { kUint4, kUint8, kE2M1, kE4M3 };
enum class ScaleType { kFloat32, kFloat16, kBFloat16, kE8M0, kE4M3 };

// What coded_layout.h needs to know of a matrix.
struct Coding {
  Element element;
  int group;
  ScaleType scale;
  bool zero_points, reordered;
  bool rounds_inputs;  // Whether a matmul may treat its inputs as it would for bfloat16 weights.
};

struct Matrix {
  void* data;
  Precision precision;
  int outputs, inputs;
  Coding coding = {};
};

// Rows of float32, which may be some of the columns of wider rows.
struct Activations {
  float* data;
  int64_t stride;
  int width;

  float* operator[](int64_t row) const { return data + row * stride; }
};

constexpr int kPageTokens = kPanelOutputs;

}  // namespace greenroom
