#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "coded_layout.h"
#include "pack.h"
#include "vector/minifloat.h"

namespace greenroom {
namespace {

using namespace KERNEL_PATH;

// The number in the top bits of a word. It must be exact there.
uint32_t narrow_exactly(ScaleType type, float number, const char* complaint) {
  const auto minifloat = [&](int exponent_bits, float rebias) {
    const uint32_t bits = std::bit_cast<uint32_t>(number * rebias);
    return (bits & 0x80000000) | (bits << (8 - exponent_bits) & 0x7fffffff);
  };
  uint32_t word = std::bit_cast<uint32_t>(number);
  if (type == ScaleType::kFloat16) word = minifloat(5, 0x1p-112f);
  if (type == ScaleType::kE4M3) word = minifloat(4, 0x1p-120f);
  if (type == ScaleType::kE8M0) word <<= 1;
  if (!std::isfinite(number) || widen_scale(type, word) != number) throw std::invalid_argument(complaint);
  return word;
}

void write_field(Line* panel, int lane, Field field, uint32_t top_bits) {
  uint32_t& word = panel[field.line].words[lane];
  word = (field.shift ? word : 0) | top_bits >> (32 - field.bits) << field.shift;
}

void store_codes(Element element, const uint8_t* codes, int count, uint8_t* stored) {
  uint8_t largest = 0;
  const uint8_t mask = element == Element::kE4M3 ? 0x7f : 0xff;
  for (int i = 0; i < count; i++) largest = std::max<uint8_t>(largest, codes[i] & mask);
  if (bits_of(element) == 4 && largest > 15) throw std::invalid_argument("a code doesn't fit in four bits");
  if (element == Element::kE4M3 && largest == mask) throw std::invalid_argument("a weight is NaN");
  for (int i = 0; i < count; i++) stored[i] = stored_code(element, codes[i]);
}

template <int kBits>
void write_codes(const std::vector<uint8_t>& stored, Line* line, int lane) {
  constexpr int kInputs = 32 / kBits;
  for (const uint8_t *codes = stored.data(), *end = codes + stored.size(); codes < end; codes += kInputs, line++) {
    uint32_t word = 0;
    for (int i = 0; i < kInputs; i++) word |= uint32_t{codes[i]} << first_bit(i, kBits);
    line->words[lane] = word;
  }
}

}  // namespace

int64_t coded_bytes(const Matrix& matrix) { return CodedLayout(matrix).bytes(); }

void pack_coded(const CodedRows& rows, const Matrix& target, int first_output) {
  const CodedLayout layout(target);
  const Coding& coding = target.coding;
  const int groups = layout.groups();
  std::vector<uint8_t> stored(layout.inputs);
  for (int64_t row = 0; row < rows.count; row++) {
    Line* panel = layout.panel(target.data, (first_output + row) / kPanelOutputs);
    const int lane = (first_output + row) % kPanelOutputs;
    const float row_scale = rows.row_scales ? rows.row_scales[row] : 1;
    panel->words[lane] = narrow_exactly(ScaleType::kFloat32, row_scale, "a row's scale isn't finite");
    for (int group = 0; group < groups; group++) {
      const int64_t index = row * groups + group;
      write_field(panel, lane, layout.scale(group),
                  narrow_exactly(coding.scale, rows.scales[index], "a scale isn't finite, or doesn't fit its type"));
      if (!coding.zero_points) continue;
      write_field(panel, lane, layout.zero(group),
                  narrow_exactly(ScaleType::kBFloat16, rows.zeros[index], "a zero point is out of range"));
    }
    store_codes(coding.element, rows.codes + row * target.inputs, target.inputs, stored.data());
    (bits_of(coding.element) == 4 ? write_codes<4> : write_codes<8>)(stored, panel + layout.first_code_line, lane);
  }
}

void pack_order(const int32_t* order, const Matrix& target) {
  std::copy_n(order, target.inputs, CodedLayout(target).order(target.data));
}

}  // namespace greenroom
