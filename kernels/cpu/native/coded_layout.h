// How a matrix of codes lies in memory. kernels/operations/codes.py says what the codes mean.
//
// Like any matrix, it is a run of panels whose lines hold a word for each output. A panel has a line of row scales,
// lines of the groups' scales, lines of their zero points in bfloat16 if it has those, and then lines of codes. The
// order of a reordered matrix follows its last panel, as int32.
#pragma once

#include "layout.h"

namespace greenroom {

constexpr int kStepInputs = 16;  // Rows are padded to a multiple of this, and groups are one.

struct Line {
  uint32_t words[kPanelOutputs];
};

constexpr int bits_of(Element element) { return element == Element::kUint4 || element == Element::kE2M1 ? 4 : 8; }

constexpr int bits_of(ScaleType type) {
  return type == ScaleType::kFloat32 ? 32 : type == ScaleType::kFloat16 || type == ScaleType::kBFloat16 ? 16 : 8;
}

// Where a word keeps its codes. Neighbours lie half a word apart, as a pair of bfloat16 does.
constexpr int first_bit(int input, int bits) { return input % 2 * 16 + input / 2 * bits; }

// Every element is stored with tables in mind: a nibble as it is, and a byte as a sign and a magnitude.
constexpr uint8_t stored_code(Element element, uint8_t code) {
  return element != Element::kUint8 ? code : code ^ (code < 128 ? 0xff : 0x80);
}

// What an integer's value is counted from. A byte's lies between two codes, so that its values are symmetric.
constexpr float centre_of(Element element) {
  return element == Element::kUint4 ? 8 : element == Element::kUint8 ? 127.5f : 0;
}

// The value of a stored code, less the centre. Each is exact in bfloat16.
constexpr float value_of(Element element, int stored) {
  if (element == Element::kUint4) return stored - centre_of(element);
  const int sign_bit = 1 << (bits_of(element) - 1), magnitude = stored % sign_bit;
  const float sign = stored & sign_bit ? -1 : 1;
  if (element == Element::kUint8) return sign * (magnitude + 0.5f);
  const int steps = element == Element::kE2M1 ? 2 : 8, exponent = magnitude / steps;
  const float least = element == Element::kE2M1 ? 0.5f : 0x1p-9f;
  return sign * least * (exponent == 0 ? magnitude : (steps + magnitude % steps) << (exponent - 1));
}

// Some bits of each word of a line.
struct Field {
  int line, shift, bits;
};

struct CodedLayout {
  Coding coding;
  int inputs, group;  // Both are whole steps.
  int scale_bits, first_zero_line, first_code_line, lines;
  int64_t panels;

  explicit CodedLayout(const Matrix& matrix)
      : coding(matrix.coding),
        inputs(round_up(matrix.inputs, kStepInputs)),
        group(coding.group < matrix.inputs ? coding.group : inputs),
        scale_bits(bits_of(coding.scale)),
        first_zero_line(1 + ceil_div(groups() * scale_bits, 32)),
        first_code_line(first_zero_line + (coding.zero_points ? ceil_div(groups(), 2) : 0)),
        lines(first_code_line + inputs * bits_of(coding.element) / 32),
        panels(round_up(ceil_div(matrix.outputs, kPanelOutputs), kMaxTilePanels)) {}

  int groups() const { return ceil_div(inputs, group); }
  int64_t bytes() const { return panels * lines * kLineBytes + (coding.reordered ? inputs * sizeof(int32_t) : 0); }

  Line* panel(void* data, int64_t index) const { return static_cast<Line*>(data) + index * lines; }
  int32_t* order(void* data) const {
    return coding.reordered ? reinterpret_cast<int32_t*>(panel(data, panels)) : nullptr;
  }

  Field scale(int group_index) const { return field(1, group_index, scale_bits); }
  Field zero(int group_index) const { return field(first_zero_line, group_index, 16); }
  float default_zero() const { return coding.element == Element::kUint8 ? 128 : centre_of(coding.element); }

 private:
  static Field field(int first_line, unsigned index, int bits) {
    return {first_line + int(index * bits / 32), int(index * bits % 32), bits};
  }
};

}  // namespace greenroom
