#include "pack.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "vector/group.h"

namespace greenroom {
namespace {

using namespace KERNEL_PATH;

template <class Work>
void with_source(const void* source, Precision precision, Work work) {
  switch (precision) {
    case Precision::kBFloat16: return work(static_cast<const BFloat16*>(source));
    case Precision::kFloat16: return work(static_cast<const Float16*>(source));
    default: return work(static_cast<const float*>(source));
  }
}

template <class T, class Source>
void convert(const Source* source, int64_t count, T* target) {
  if constexpr (std::is_same_v<T, Source>) {
    std::memcpy(target, source, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; i++) target[i] = T(float(source[i]));
  }
}

// Fills each line before the next, so that the target is written as one stream.
template <class T, class Source>
void pack_within_panel(const Source* source, int outputs, int64_t inputs, T* target) {
  constexpr int kInputs = kLineInputs<T>;
  int64_t input = 0;
  for (; input + kInputs <= inputs; input += kInputs, target += kLineElements<T>) {
    for (int i = 0; i < outputs; i++) convert(source + i * inputs + input, kInputs, target + i * kInputs);
  }
  for (int i = 0; i < outputs; i++) convert(source + i * inputs + input, inputs - input, target + i * kInputs);
}

// Rounds rotated weights to levels, and returns the header that turns those back into weights.
template <int kBits>
uint32_t quantize(Group& group) {
  constexpr float kLowest = -(1 << (kBits - 1)), kHighest = -kLowest - 1;
  const float high = group.peak(1), low = -group.peak(-1);
  float scale = std::max((high - low) / (kHighest - kLowest + 0.5f), 1e-30f), offset = (high + low + scale) / 2;
  const auto levels_of = [&](Floats weights) {
    const Floats levels = max(broadcast(kLowest), (weights - offset) * (1 / scale));
    return (levels < kHighest ? levels : broadcast(kHighest)) + Group::kRounder - Group::kRounder;
  };
  // With few levels, it pays to fit the scale and offset to them by least squares, and to round again.
  for (int fit = 0; fit < (kBits == 4 ? 2 : 0); fit++) {
    Floats level_sums = {}, weight_sums = {}, squares = {}, products = {};
    for (const Floats& weights : group.parts) {
      const Floats levels = levels_of(weights);
      level_sums += levels, weight_sums += weights, squares += levels * levels, products += levels * weights;
    }
    const float mean_level = sum_of(level_sums) / kGroupInputs, mean_weight = sum_of(weight_sums) / kGroupInputs;
    const float variance = sum_of(squares) / kGroupInputs - mean_level * mean_level;
    if (!(variance > 0)) break;
    scale = std::max((sum_of(products) / kGroupInputs - mean_level * mean_weight) / variance, 1e-30f);
    offset = mean_weight - scale * mean_level;
  }
  scale = float(BFloat16(scale)), offset = float(BFloat16(offset));
  for (Floats& part : group.parts) part = levels_of(part) + float{Quantized<kBits>::kZero};
  return BFloat16(scale / kGroupInputs).bits | uint32_t{BFloat16(offset / kGroupInputs).bits} << 16;
}

template <int kBits, class Source>
void pack_rows(const Source* rows, int outputs, int64_t inputs, Quantized<kBits>* matrix, int first_output) {
  constexpr int kLines = Quantized<kBits>::kLines;
  for (int output = first_output; output < first_output + outputs; output++, rows += inputs) {
    Quantized<kBits>* block = matrix + output / kPanelOutputs * ceil_div(inputs, kGroupInputs);
    for (int64_t input = 0; input < inputs; input += kGroupInputs, block++) {
      float weights[kGroupInputs] = {};
      convert(rows + input, std::min<int64_t>(kGroupInputs, inputs - input), weights);
      Group group(weights, kGroupInputs);
      group.rotate();
      block->header[output % kPanelOutputs] = quantize<kBits>(group);
      uint32_t words[kGroupWords];
      group.to_bytes(words);
      for (int word = kLines; word < kGroupWords; word++) words[word - kLines] |= words[word] << 4;
      for (int line = 0; line < kLines; line++) block->lines[line][output % kPanelOutputs] = words[line];
    }
  }
}

// The high byte from which eight in a row cover the most weights.
uint32_t choose_base(const std::vector<BFloat16>& weights, int inputs) {
  int counts[128] = {}, best = 0, most = 0;
  for (int i = 0; i < inputs; i++) counts[weights[i].bits >> 8 & 127]++;
  for (int top = 0, covered = 0; top < 128; top++) {
    covered += counts[top] - (top >= 8 ? counts[top - 8] : 0);
    if (covered > most) best = std::max(top - 7, 0), most = covered;
  }
  return best << 8;
}

template <class Source>
void pack_rows(const Source* rows, int outputs, int64_t inputs, Lossless* matrix, int first_output) {
  if (inputs > Lossless::kMaxInputs) throw std::invalid_argument("its rows are too long");
  std::vector<BFloat16> weights(round_up(inputs, Lossless::kBlockInputs));
  for (int output = first_output; output < first_output + outputs; output++, rows += inputs) {
    Lossless* panel = matrix + output / kPanelOutputs * panel_lines<Lossless>(inputs);
    const int lane = output % kPanelOutputs;
    convert(rows, inputs, weights.data());
    const uint32_t base = choose_base(weights, inputs);
    int exceptions = 0;
    for (int i = 0; i < inputs; i++) {
      uint16_t& bits = weights[i].bits;
      if ((bits & 0x7fff) - base < 0x800) [[likely]] {
        bits -= base;
        continue;
      }
      if (exceptions == Lossless::max_exceptions(inputs))
        throw std::invalid_argument("too many of a row's weights are zero, or far from the rest");
      panel[Lossless::first_exception(inputs) + exceptions++].words[lane] = uint32_t(i) << 16 | std::exchange(bits, 0);
    }
    panel->words[lane] = base << 16 | base | exceptions;
    Lossless* block = panel + 1;
    for (int i = 0; i < inputs; i += Lossless::kBlockInputs, block += Lossless::kBlockLines) {
      uint32_t words[4], high_bits = 0;
      std::memcpy(words, &weights[i], sizeof words);
      for (int line = 0; line < 4; line++) high_bits |= std::rotr(words[line] & Lossless::kHighBits, 4 * line);
      for (int pair = 0; pair < 2; pair++) {
        block[pair].words[lane] = (words[2 * pair] & Lossless::kLowBytes) | (words[2 * pair + 1] & Lossless::kLowBytes)
                                                                                << 8;
      }
      block[2].words[lane] = high_bits;
    }
  }
}

template <class Source>
void pack_rows(const Source* rows, int outputs, int64_t inputs, Float16* matrix, int first_output) {
  if constexpr (std::is_same_v<Source, Float16>) {
    for (int output = first_output; output < first_output + outputs; output++, rows += inputs) {
      Float16* target = matrix + packed_index<Float16>(output, 0, inputs);
      for (int64_t input = 0; input < inputs; input++) target[input * kPanelOutputs] = rows[input];
    }
  } else {
    throw std::invalid_argument("only float16 weights are held as float16");
  }
}

template <class T, class Source>
void pack_rows(const Source* rows, int outputs, int64_t inputs, T* matrix, int first_output) {
  for (int done = 0, count; done < outputs; done += count) {
    const int output = first_output + done;
    count = std::min(outputs - done, kPanelOutputs - output % kPanelOutputs);
    pack_within_panel(rows + done * inputs, count, inputs, matrix + packed_index<T>(output, 0, inputs));
  }
}

}  // namespace

int64_t matrix_bytes(Precision precision, int outputs, int inputs) {
  int64_t panel_bytes = 0;
  with_matrix_type(precision, [&]<class T>() { panel_bytes = panel_lines<T>(inputs) * kLineBytes; });
  return round_up(ceil_div(outputs, kPanelOutputs), kMaxTilePanels) * panel_bytes;
}

void pack_matrix(const void* source, Precision precision, int outputs, const Matrix& target, int first_output) {
  with_source(source, precision, [&](const auto* rows) {
    with_matrix_type(target.precision, [&]<class T>() {
      pack_rows(rows, outputs, target.inputs, static_cast<T*>(target.data), first_output);
    });
  });
}

void widen_vector(const void* source, Precision precision, int64_t count, float* target) {
  with_source(source, precision, [&](const auto* numbers) { convert(numbers, count, target); });
}

}  // namespace greenroom
