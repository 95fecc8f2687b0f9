// What the matmul and the embedding need to know of each weight format. A row of inputs is staged as one `Staged` for
// each kInputs of them. A few rows, which do little but wait for memory, ask for weights kLookAheadBytes ahead.
#pragma once

#include <algorithm>

#include "tile.h"
#include "vector/group.h"

namespace greenroom::KERNEL_PATH {

// Floating-point weights.
template <class T>
struct Format {
  static constexpr int kInputs = kStagedInputs, kSums = kAccumulators, kLookAheadBytes = 1024;

  struct Staged {
    Factor<T> inputs[kInputs];
  };

  template <class Row>
  static void stage_rows(int rows, int width, Row row_at, Staged* staged) {
    stage(rows, width, row_at, staged->inputs);
  }

  // Calls fetch() for each line that it reads of a panel.
  template <int kRows, int kVectors, int kPanels, class Fetch>
  INLINED static void add_panels(Floats (&sums)[kRows][kVectors], const T* const (&panels)[kPanels], int inputs,
                                 const Staged* staged, Fetch fetch) {
    add_lines(sums, panels, panel_lines<T>(inputs), staged->inputs, fetch);
  }

  static void read_row(const T* matrix, int output, int inputs, float* out) {
    for (int i = 0; i < inputs; i++) out[i] = float(matrix[packed_index<T>(output, i, inputs)]);
  }
};

// Multiplies as float32 does, to the last bit.
template <>
struct Format<Float16> : Format<float> {
  template <int kRows, int kVectors, int kPanels, class Fetch>
  INLINED static void add_panels(Floats (&sums)[kRows][kVectors], const Float16* const (&panels)[kPanels], int inputs,
                                 const Staged* staged, Fetch fetch) {
    _Pragma("GCC unroll 1") for (int64_t input = 0; input < inputs; input += 2) {
      fetch();
      const float* factors = staged[input / kInputs * kRows].inputs + input % kInputs;
      UNROLLED for (int i = 0; i < 2; i++) {
        add_outer_product(
            sums, [&](int row) INLINED { return factors[row * kInputs + i]; },
            [&](int v) INLINED {
              return load_float16(panels[v / kPanelVectors] + (input + i) * kPanelOutputs + v % kPanelVectors * kLanes);
            });
      }
    }
  }

  static void read_row(const Float16* matrix, int output, int inputs, float* out) {
    for (int i = 0; i < inputs; i++) out[i] = float(matrix[packed_index<Float16>(output, i, inputs)]);
  }
};

// Multiplies as bfloat16 does, once it has unpacked a line. Exceptions are added last.
template <>
struct Format<Lossless> : Format<BFloat16> {
  // A core that is busy unpacking doesn't run far enough ahead to hide even the second-level cache.
  static constexpr int kLookAheadBytes = 2048, kNearLines = 8;

  template <int kRows, int kVectors, int kPanels, class Fetch>
  INLINED static void add_panels(Floats (&sums)[kRows][kVectors], const Lossless* const (&panels)[kPanels], int inputs,
                                 const Staged* staged, Fetch fetch) {
    fetch();
    for (int64_t input = 0, block = 1; input < inputs;
         input += Lossless::kBlockInputs, block += Lossless::kBlockLines) {
      const Factor<BFloat16>* factors = staged[input / kInputs * kRows].inputs + input % kInputs;
      UNROLLED for (int line = 0; line < 4; line++) {
        if (line < Lossless::kBlockLines) {
          fetch();
          UNROLLED for (const Lossless* panel : panels) __builtin_prefetch(panel + block + line + kNearLines);
        }
        Words words[kVectors];
        UNROLLED for (int v = 0; v < kVectors; v++) {
          const auto at = [&](int64_t index) INLINED {
            return load<Words>(panels[v / kPanelVectors][index].words + v % kPanelVectors * kLanes);
          };
          words[v] = Lossless::unpack(at(0) & Lossless::kBase, at(block + line / 2), at(block + 2), line);
        }
        add_words<BFloat16>(
            sums, [&](int v) INLINED { return words[v]; },
            [&](int row) INLINED { return factors + row * kInputs + 2 * line; });
      }
    }
    for (int line = 0; line < Lossless::max_exceptions(inputs); line++) fetch();
  }

  static void add_exceptions(Floats (*sums)[kPanelVectors], int rows, const Lossless* panel, int inputs,
                             const Staged* staged) {
    for (int output = 0; output < kPanelOutputs; output++) {
      for_each_exception(panel, output, inputs, [&](int input, float weight) {
        const float missing = weight - std::bit_cast<float>((panel->words[output] & Lossless::kBase) << 16);
        for (int row = 0; row < rows; row++) {
          sums[row][output / kLanes][output % kLanes] +=
              missing * float(staged[input / kInputs * rows + row].inputs[input % kInputs]);
        }
      });
    }
  }

  static void read_row(const Lossless* matrix, int output, int inputs, float* out) {
    const Lossless* panel = matrix + output / kPanelOutputs * panel_lines<Lossless>(inputs);
    const int lane = output % kPanelOutputs;
    for (int i = 0; i < inputs; i++) {
      const Lossless* block = panel + 1 + i / Lossless::kBlockInputs * Lossless::kBlockLines;
      const int line = i % Lossless::kBlockInputs / 2;
      const uint32_t base = panel->words[lane] & Lossless::kBase;
      const uint32_t pair = Lossless::unpack(base, block[line / 2].words[lane], block[2].words[lane], line);
      out[i] = std::bit_cast<float>(pair >> i % 2 * 16 << 16);
    }
    for_each_exception(panel, lane, inputs, [&](int input, float weight) { out[input] = weight; });
  }

 private:
  template <class Work>
  static void for_each_exception(const Lossless* panel, int output, int inputs, Work work) {
    for (uint32_t i = 0; i < (panel->words[output] & Lossless::kCount); i++) {
      const uint32_t exception = panel[Lossless::first_exception(inputs) + i].words[output];
      work(exception >> 16, std::bit_cast<float>(exception << 16));
    }
  }
};

// Integer weights. Inputs become bytes too, with a scale for each group of each row, so rows stay independent.
template <int kBits>
struct Format<Quantized<kBits>> {
  using Block = Quantized<kBits>;
  static constexpr int kInputs = kGroupInputs, kSums = kIntegerAccumulators, kLookAheadBytes = 1024;

  // A word of weights is multiplied in parts, if it holds nibbles or if its even and odd bytes are widened.
  static constexpr bool kWidened = kBits == 8 && kWidensBytes;
  static constexpr int kParts = kWidened ? 2 : 8 / kBits;

  struct alignas(16) Staged {
    uint32_t words[kParts * Block::kLines];
    float scale, total;
    uint32_t start;  // Takes back what a dot product gains from weights that are stored or multiplied as unsigned.
  };

  template <class Row>
  static void stage_rows(int rows, int width, Row row_at, Staged* staged) {
    for (int input = 0; input < width; input += kInputs) {
      for (int row = 0; row < rows; row++) stage_group(row_at(row) + input, width - input, *staged++);
    }
  }

  template <int kRows, int kVectors, int kPanels, class Fetch>
  INLINED static void add_panels(Floats (&sums)[kRows][kVectors], const Block* const (&panels)[kPanels], int inputs,
                                 const Staged* staged, Fetch fetch) {
    const int64_t blocks = ceil_div(inputs, kInputs);
    for (int64_t block = 0; block < blocks; block++) add_block(sums, panels, block, staged + block * kRows, fetch);
  }

  template <int kRows, int kVectors, int kPanels, class Fetch>
  INLINED static void add_block(Floats (&sums)[kRows][kVectors], const Block* const (&panels)[kPanels], int64_t block,
                                const Staged* staged, Fetch fetch) {
    Words dots[kRows][kVectors];
    UNROLLED for (int row = 0; row < kRows; row++) {
      UNROLLED for (Words& dot : dots[row]) dot = Words{} + staged[row].start;
    }
    // Unrolled, this loop makes GCC spill the sums.
    _Pragma("GCC unroll 1") for (int line = 0; line < Block::kLines; line++) {
      fetch();
      const auto words = [&](int v) INLINED {
        return load<Words>(panels[v / kPanelVectors][block].lines[line] + v % kPanelVectors * kLanes);
      };
      UNROLLED for (int v = 0; v < kVectors; v += 2) {
        UNROLLED for (int part = 0; part < kParts; part++) {
          const Words first = part_of(words(v), part), second = part_of(words(v + 1), part);
          UNROLLED for (int row = 0; row < kRows; row++) {
            const Words inputs = broadcast_word(staged[row].words + part * Block::kLines + line);
            dots[row][v] = byte_dot<kBits>(dots[row][v], first, inputs);
            dots[row][v + 1] = byte_dot<kBits>(dots[row][v + 1], second, inputs);
          }
          asm volatile("" ::: "memory");  // As in add_outer_product.
        }
      }
    }
    fetch();
    UNROLLED for (int v = 0; v < kVectors; v++) {
      const Words header = load<Words>(panels[v / kPanelVectors][block].header + v % kPanelVectors * kLanes);
      const Floats scales = widen(header, 0), offsets = widen(header, 1);
      UNROLLED for (int row = 0; row < kRows; row++) {
        const Floats dot = __builtin_convertvector((Ints)finish_byte_dot<kBits>(dots[row][v]), Floats);
        const Floats scaled = multiply_add(dot * staged[row].scale, scales, sums[row][v]);
        sums[row][v] = multiply_add(broadcast(staged[row].total), offsets, scaled);
      }
    }
    asm volatile("" ::"r"(sums) : "memory");  // Keeps these sums in memory, and the registers for the integer ones.
  }

  static void read_row(const Block* matrix, int output, int inputs, float* out) {
    const Block* block = matrix + output / kPanelOutputs * ceil_div(inputs, kInputs);
    for (int input = 0; input < inputs; input += kInputs, block++) {
      float weights[kInputs];
      for (int i = 0; i < kInputs; i++) weights[i] = block->weight(output % kPanelOutputs, i);
      Group group(weights, kInputs);
      group.rotate();
      std::memcpy(out + input, group.parts, std::min(kInputs, inputs - input) * sizeof(float));
    }
  }

 private:
  using Ints = int32_t __attribute__((vector_size(sizeof(Words))));
  using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));
  using Bytes = int8_t __attribute__((vector_size(sizeof(Words))));

  // A widened weight stays in the upper byte, which saves a shift.
  INLINED static Words part_of(Words weights, int part) {
    if constexpr (kWidened) return part == 0 ? (Words)((Shorts)weights << 8) : weights & 0xff00ff00;
    return Block::bytes_of(weights, part);
  }

  static void stage_group(const float* inputs, int count, Staged& staged) {
    Group group(inputs, count);
    group.rotate();
    // A NaN has spread to every input by now, and std::max passes its first argument's on.
    const float peak = std::max(std::max(group.peak(1), group.peak(-1)), 1e-30f);
    staged.scale = peak / 127;
    staged.total = kInputs * inputs[0];  // Every other input is added as often as it is subtracted.
    for (Floats& part : group.parts) part *= 127 / peak;
    group.to_bytes(staged.words);

    Words start = {};
    if constexpr (kWidened) {
      for (int i = 0; i < kGroupWords; i += kLanes) {
        const Shorts bytes = load<Shorts>(staged.words + i), even = bytes << 8 >> 8, odd = bytes >> 8;
        std::memcpy(staged.words + i, &even, sizeof even);
        std::memcpy(staged.words + kGroupWords + i, &odd, sizeof odd);
      }
    } else {
      for (const uint32_t word : staged.words) {
        start = byte_dot<kBits>(start, Words{} + Block::kZero * 0x01010101, (Words)-(Bytes)(Words{} + word));
      }
    }
    staged.start = start[0];
  }
};

}  // namespace greenroom::KERNEL_PATH
