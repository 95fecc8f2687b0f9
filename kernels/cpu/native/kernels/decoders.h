// What turns a line of codes into factors. `prepare` does what the whole line shares, and part(prepared, i) is then the
// i-th line that plain weights of type `Weight` would have. value_of a code is kUnit times its factor, plus kShift.
#pragma once

#include <array>

#include "coded_layout.h"
#include "tile.h"
#include "vector/minifloat.h"

namespace greenroom::KERNEL_PATH {

template <class Entry, int kCount, class At>
constexpr std::array<Entry, kCount> table_of(At at) {
  std::array<Entry, kCount> table{};
  for (int i = 0; i < kCount; i++) table[i] = at(i);
  return table;
}

constexpr uint16_t bfloat16_of(Element element, int stored) {
  return std::bit_cast<uint32_t>(value_of(element, stored)) >> 16;
}

// One of each word's four signed bytes.
INLINED inline Words widen_bytes(Words bytes, int byte) {
  using Ints = int32_t __attribute__((vector_size(sizeof(Words))));
  return (Words) __builtin_convertvector((Ints)(bytes << (24 - 8 * byte)) >> 24, Floats);
}

// Weights that a decoder has written out.
template <class T>
struct Expanded {
  using Weight = T;
  static constexpr int kInputs = kLineInputs<T>;

  INLINED Words prepare(Words line) const { return line; }
  INLINED Words part(Words line, int) const { return line; }
};

// Twice any nibble's value is a signed byte.
struct NibblesToFloats {
  using Weight = float;
  static constexpr int kInputs = 8;
  static constexpr float kUnit = 0.5f, kShift = 0;

  template <Element kElement>
  static constexpr auto kTable = table_of<int8_t, sizeof(Words)>([](int i) { return 2 * value_of(kElement, i % 16); });

  Words table;

  explicit NibblesToFloats(Element element)
      : table(load<Words>(element == Element::kUint4 ? &kTable<Element::kUint4> : &kTable<Element::kE2M1>)) {}

  INLINED std::array<Words, 2> prepare(Words line) const {
    return {look_up_bytes(table, line & 0x0f0f0f0f), look_up_bytes(table, line >> 4 & 0x0f0f0f0f)};
  }

  INLINED Words part(const std::array<Words, 2>& bytes, int i) const {
    return widen_bytes(bytes[first_bit(i, 4) / 4 % 2], first_bit(i, 4) / 8);
  }
};

struct IntegersToFloats {
  using Weight = float;
  static constexpr int kInputs = 4;
  static constexpr float kUnit = 1, kShift = 0.5f;

  explicit IntegersToFloats(Element) {}

  // From signs and magnitudes to two's complement.
  INLINED Words prepare(Words line) const {
    using Bytes = int8_t __attribute__((vector_size(sizeof(Words))));
    return line ^ ((Words)((Bytes)line < 0) & 0x7f7f7f7f);
  }

  INLINED Words part(Words bytes, int i) const { return widen_bytes(bytes, first_bit(i, 8) / 8); }
};

struct E4M3ToFloats {
  using Weight = float;
  static constexpr int kInputs = 4;
  static constexpr float kUnit = 1, kShift = 0;

  explicit E4M3ToFloats(Element) {}

  INLINED Words prepare(Words line) const { return line; }
  INLINED Words part(Words line, int i) const { return (Words)widen_minifloats<4, 3>(line << (24 - first_bit(i, 8))); }
};

// The last two are for a path with pair_dot. They are templates so that no other path needs their instructions.
template <class Vector = Words>
struct NibblesToPairs {
  using Weight = BFloat16;
  static constexpr int kInputs = 8;
  static constexpr float kUnit = 1, kShift = 0;

  // It is there twice, so that an index's fifth bit needn't be cleared.
  template <Element kElement>
  static constexpr auto kTable = table_of<uint16_t, 32>([](int i) { return bfloat16_of(kElement, i % 16); });

  Vector table;

  explicit NibblesToPairs(Element element)
      : table(load<Vector>(element == Element::kUint4 ? &kTable<Element::kUint4> : &kTable<Element::kE2M1>)) {}

  INLINED Vector prepare(Vector line) const { return line; }
  INLINED Vector part(Vector line, int i) const { return look_up_shorts(table, line >> 4 * i); }
};

template <class Vector = Words>
struct BytesToPairs {
  using Weight = BFloat16;
  static constexpr int kInputs = 4;
  static constexpr float kUnit = 1, kShift = 0;

  // The low byte of each magnitude's bfloat16, and then the high one.
  template <Element kElement>
  static constexpr auto kTable =
      table_of<uint8_t, 256>([](int i) { return bfloat16_of(kElement, i % 128) >> i / 128 * 8; });

  std::array<Vector, 4> tables;

  explicit BytesToPairs(Element element)
      : tables(load<decltype(tables)>(element == Element::kUint8 ? &kTable<Element::kUint8>
                                                                 : &kTable<Element::kE4M3>)) {}

  INLINED std::array<Vector, 2> prepare(Vector line) const {
    return {look_up_bytes(tables[0], tables[1], line), look_up_bytes(tables[2], tables[3], line) | (line & 0x80808080)};
  }

  INLINED Vector part(const std::array<Vector, 2>& halves, int i) const { return join_bytes(halves[0], halves[1], i); }
};

// Calls work.operator()<Decoder>(), with the decoder from this element to that type.
template <class Weight, class Work>
void with_decoder(Element element, Work work) {
  const bool nibbles = bits_of(element) == 4;
  if constexpr (std::is_same_v<Weight, BFloat16>) {
    nibbles ? work.template operator()<NibblesToPairs<>>() : work.template operator()<BytesToPairs<>>();
  } else if (nibbles) {
    work.template operator()<NibblesToFloats>();
  } else if (element == Element::kUint8) {
    work.template operator()<IntegersToFloats>();
  } else {
    work.template operator()<E4M3ToFloats>();
  }
}

}  // namespace greenroom::KERNEL_PATH
