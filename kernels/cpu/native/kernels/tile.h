// The register tile under both the matmul and attention. Each of its sums is one chain of multiply-adds, in order,
// that no other lane or row touches. So the tile's shape decides the speed and never a bit of the result.
#pragma once

#include <algorithm>
#include <type_traits>

#include "vector/vector.h"

#define UNROLLED _Pragma("GCC unroll 32")
#define INLINED __attribute__((always_inline))

namespace greenroom::KERNEL_PATH {

constexpr int kPanelVectors = kPanelOutputs / kLanes;
constexpr int kPairLanes = 2 * kLanes;  // Vectors are taken two at a time.
constexpr int kStagedInputs = 32;

// What weights or keys of type T are multiplied by. A path that multiplies bfloat16 pairs rounds both sides.
template <class T>
using Factor = std::conditional_t<kHasPairDot, T, float>;

constexpr int rows_that_fit(int panels, int sums = kAccumulators) { return sums / (panels * kPanelVectors); }

constexpr int kMaxTileRows = rows_that_fit(kMinTilePanels);

// Few rows take more panels at a time, or there would be too few chains to hide a multiply-add's latency.
constexpr int panels_that_fit(int rows, int sums = kAccumulators) {
  int panels = kMaxTilePanels;
  while (rows > rows_that_fit(panels, sums)) panels /= 2;
  return panels;
}

// Cuts rows into the fewest batches that fit a tile, all of nearly one size, since a thin last batch would be slow.
struct RowBatches {
  int rows, count;

  RowBatches(int rows, int tile_rows) : rows(rows), count(ceil_div(rows, tile_rows)) {}

  int first(int batch) const { return int64_t{batch} * rows / count; }
  int size(int batch) const { return first(batch + 1) - first(batch); }
};

// Calls work.operator()<count>(), for a count from kMin to kMax.
template <int kMax, int kMin = 1, class Work>
inline void with_constant(int count, const Work& work) {
  if (count == kMax) return work.template operator()<kMax>();
  if constexpr (kMax > kMin) with_constant<kMax - 1, kMin>(count, work);
}

// sums[row][v] += factor(row) * vector(v), two vectors at a time, as a full tile has no registers for more.
template <int kRows, int kVectors, class Scalar, class Vector>
INLINED inline void add_outer_product(Floats (&sums)[kRows][kVectors], Scalar factor, Vector vector) {
  UNROLLED for (int v = 0; v < kVectors; v += 2) {
    const Floats first = vector(v), second = vector(v + 1);
    UNROLLED for (int row = 0; row < kRows; row++) {
      const Floats spread = broadcast(factor(row));
      sums[row][v] = accumulate(sums[row][v], spread, first);
      sums[row][v + 1] = accumulate(sums[row][v + 1], spread, second);
    }
    // Loading again is cheaper than the spills that the compiler would make to keep what it has loaded.
    if constexpr (kRows > 1) asm volatile("" ::: "memory");
  }
}

// Adds a line of weights or values of type T, whose vectors words(v) gives, times the inputs at inputs(row) that it
// covers.
template <class T, int kRows, int kVectors, class Line, class Inputs>
INLINED inline void add_words(Floats (&sums)[kRows][kVectors], Line words, Inputs inputs) {
  if constexpr (std::is_same_v<Factor<T>, BFloat16>) {
    UNROLLED for (int row = 0; row < kRows; row++) {
      const Words pair = broadcast_word(inputs(row));
      UNROLLED for (int v = 0; v < kVectors; v++) sums[row][v] = pair_dot(words(v), pair, sums[row][v]);
    }
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    UNROLLED for (int half = 0; half < 2; half++) {
      add_outer_product(
          sums, [&](int row) INLINED { return inputs(row)[half]; },
          [&](int v) INLINED { return widen(words(v), half); });
    }
  } else {
    add_outer_product(
        sums, [&](int row) INLINED { return *inputs(row); }, [&](int v) INLINED { return (Floats)words(v); });
  }
}

// Adds the first `lines` of each panel, times inputs that `stage` has laid out. Calls fetch() for each line.
template <class T, int kRows, int kVectors, int kPanels, class Fetch>
INLINED inline void add_lines(Floats (&sums)[kRows][kVectors], const T* const (&panels)[kPanels], int64_t lines,
                              const Factor<T>* inputs, Fetch fetch) {
  for (int64_t line = 0; line < lines; inputs += (kRows - 1) * kStagedInputs) {
    const int64_t end = std::min(lines, line + kStagedInputs / kLineInputs<T>);
    _Pragma("GCC unroll 1") for (; line < end; line++, inputs += kLineInputs<T>) {
      fetch();
      const auto words = [&](int v) INLINED {
        const T* first_word = panels[v / kPanelVectors] + line * kLineElements<T>;
        return load<Words>(first_word + v % kPanelVectors * kLanes * kLineInputs<T>);
      };
      add_words<T>(sums, words, [&](int row) INLINED { return inputs + row * kStagedInputs; });
    }
  }
}

// Stores two vectors as factors.
template <class Input, class Vector>
INLINED inline void store_factors(Input* to, Vector first, Vector second) {
  if constexpr (std::is_same_v<Input, BFloat16>) {
    const Words words = narrow(first, second);
    std::memcpy(to, &words, sizeof words);
  } else {
    store(to, first), store(to + kLanes, second);
  }
}

// Lays `rows` rows out as [stretch of kStagedInputs][row][input], padded with zeros.
template <class Input, class Row>
inline void stage(int rows, int width, Row row_at, Input* staged) {
  for (int row = 0; row < rows; row++) {
    const float* from = row_at(row);
    for (int input = 0; input < width; input += kPairLanes) {
      Input* to = staged + (input / kStagedInputs * rows + row) * kStagedInputs + input % kStagedInputs;
      store_factors(to, load_up_to(width - input, from + input),
                    load_up_to(width - input - kLanes, from + input + kLanes));
    }
  }
}

}  // namespace greenroom::KERNEL_PATH
