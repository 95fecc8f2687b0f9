#include "pack.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace greenroom {
namespace {

struct Float16 {
  uint16_t bits;

  explicit operator float() const {
    const uint32_t sign = uint32_t{bits} >> 15 << 31, magnitude = (bits & 0x7fffu) << 13;
    if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | magnitude | 0x7f800000);
    return std::bit_cast<float>(sign | magnitude) * 0x1p112f;  // Corrects the exponent's bias, for subnormals too.
  }
};

template <class Work>
void with_source(const void* source, Precision precision, Work work) {
  switch (precision) {
    case Precision::kBFloat16: return work(static_cast<const BFloat16*>(source));
    case Precision::kFloat16: return work(static_cast<const Float16*>(source));
    case Precision::kFloat32: return work(static_cast<const float*>(source));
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

}  // namespace

void pack_matrix(const void* source, Precision precision, int outputs, const Matrix& target, int first_output) {
  with_source(source, precision, [&](const auto* rows) {
    with_stored_type(target.precision, [&]<class T>() {
      for (int done = 0, count; done < outputs; done += count) {
        const int output = first_output + done;
        count = std::min(outputs - done, kPanelOutputs - output % kPanelOutputs);
        T* first_word = static_cast<T*>(target.data) + packed_index<T>(output, 0, target.inputs);
        pack_within_panel(rows + int64_t{done} * target.inputs, count, target.inputs, first_word);
      }
    });
  });
}

void widen_vector(const void* source, Precision precision, int64_t count, float* target) {
  with_source(source, precision, [&](const auto* numbers) { convert(numbers, count, target); });
}

}  // namespace greenroom
