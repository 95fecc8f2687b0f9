// out = x times a matrix of codes. The inputs are cut into stretches, none of which crosses a group. A stretch is one
// chain of multiply-adds with the codes' exact values, and its zero point and scale are then applied to that sum.
//
// A few rows decode in registers. More share a stretch that is decoded once into the first-level cache. The arithmetic
// is the same.
#include "decoders.h"
#include "products.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kStretchInputs = 128;
constexpr int kFewRows = kAccumulators / 6, kFewPanels = 4 / kPanelVectors;
constexpr int kLeastBatchRows = std::min(kFewRows + 1, (kMaxTileRows + 1) / 2);  // When the rows aren't few.
// Memory is asked far ahead. A core that is busy decoding doesn't hide even the second-level cache, so that is too.
constexpr int kLookAheadLines = 48, kNearLines = 4;

struct Stretch {
  int index, group, first_input, inputs;
};

template <class Work>
INLINED inline void for_each_stretch(const CodedLayout& layout, Work work) {
  for (int index = 0, group = 0, input = 0; input < layout.inputs; group++) {
    for (const int end = std::min(layout.inputs, input + layout.group); input < end; index++) {
      const int inputs = std::min(kStretchInputs, end - input);
      work(Stretch{index, group, input, inputs});
      input += inputs;
    }
  }
}

// The panels that a tile takes. They lie far apart, so that each is followed in memory by the next tile's.
template <int kPanels>
struct Panels {
  static constexpr int kVectors = kPanels * kPanelVectors;

  const Line* first;
  int64_t gap_lines;

  INLINED Words at(int line, int v) const {
    return load<Words>(first[v / kPanelVectors * gap_lines + line].words + v % kPanelVectors * kLanes);
  }

  INLINED Words top_bits(Field field, int v) const { return at(field.line, v) << (32 - field.shift - field.bits); }

  INLINED void fetch(int line) const {
    UNROLLED for (int p = 0; p < kPanels; p++) prefetch(first + p * gap_lines + line);
  }
};

// A stretch adds scale * (its sum + offset * the total of its inputs).
template <int kVectors>
struct Correction {
  Floats scales[kVectors], offsets[kVectors];
  bool has_offsets;
};

// Reads a group's correction, for a decoder with this unit and shift, and asks memory for the next tile's.
template <int kPanels, int kVectors>
[[gnu::noinline]] void read_correction(const CodedLayout& layout, Panels<kPanels> panels, int group, float unit,
                                       float shift, Correction<kVectors>& out) {
  const Field scale = layout.scale(group), zero = layout.zero(group);
  const float centre = centre_of(layout.coding.element) + shift, steps = 1 / unit;
  if (group == 0) panels.fetch(layout.lines);
  if (scale.shift == 0) panels.fetch(layout.lines + scale.line);
  with_widener(layout.coding.scale, [&](auto widen) INLINED {
    UNROLLED for (int v = 0; v < kVectors; v++) out.scales[v] = widen(panels.top_bits(scale, v));
  });
  out.has_offsets = layout.coding.zero_points || centre != layout.default_zero();
  if (layout.coding.zero_points) {
    if (zero.shift == 0) panels.fetch(layout.lines + zero.line);
    UNROLLED for (int v = 0; v < kVectors; v++) out.offsets[v] = (centre - widen(panels.top_bits(zero, v), 1)) * steps;
  } else if (out.has_offsets) {
    std::fill_n(out.offsets, kVectors, broadcast((centre - layout.default_zero()) * steps));
  }
}

// Finishes the rows of a tile, whose panels are `columns` apart. It is the same code for every shape.
[[gnu::noipa]] void finish(const Product& op, const CodedLayout& layout, int column, int columns, int panels,
                           float unit, Floats* sums, int first_row, int rows) {
  for (int row = first_row; row < first_row + rows; row++) {
    for (int panel = column; panel < panels * columns; panel += columns, sums += kPanelVectors) {
      const uint32_t* row_scales = layout.panel(op.weight.data, panel)->words;
      for (int v = 0; v < kPanelVectors; v++) sums[v] *= load(row_scales + v * kLanes) * unit;
      write_out(op, sums, row, 1, panel * kPanelOutputs);
    }
  }
}

// A batch of rows' inputs for one stretch, as [step][row][input], and each row's total of them.
template <class Weight>
struct Inputs {
  Weight* factors;
  float* totals;
};

// Calls fetch(step) for each step.
template <int kRows, int kVectors, class Decoder, class LineAt, class Fetch>
INLINED inline void add_stretch(Floats (*sums)[kVectors], const Decoder& decoder, LineAt line_at, int steps,
                                Inputs<typename Decoder::Weight> inputs, const Correction<kVectors>& correction,
                                Fetch fetch) {
  using Weight = typename Decoder::Weight;
  constexpr int kStepLines = kStepInputs / Decoder::kInputs, kParts = Decoder::kInputs / kLineInputs<Weight>;
  Floats dots[kRows][kVectors] = {};
  const Weight* factors = inputs.factors;
  for (int step = 0, line = 0; step < steps; step++, factors += (kRows - 1) * kStepInputs) {
    fetch(step);
    _Pragma("GCC unroll 1") for (int i = 0; i < kStepLines; i++, line++, factors += Decoder::kInputs) {
      decltype(decoder.prepare(Words{})) prepared[kVectors];
      UNROLLED for (int v = 0; v < kVectors; v++) prepared[v] = decoder.prepare(line_at(line, v));
      UNROLLED for (int part = 0; part < kParts; part++) {
        add_words<Weight>(
            dots, [&](int v) INLINED { return decoder.part(prepared[v], part); },
            [&](int row) INLINED { return factors + row * kStepInputs + part * kLineInputs<Weight>; });
      }
    }
  }
  if (correction.has_offsets) {
    add_outer_product(
        dots, [&](int row) INLINED { return inputs.totals[row]; },
        [&](int v) INLINED { return correction.offsets[v]; });
  }
  UNROLLED for (int v = 0; v < kVectors; v++) {
    const Floats scales = correction.scales[v];
    UNROLLED for (int row = 0; row < kRows; row++) sums[row][v] = multiply_add(dots[row][v], scales, sums[row][v]);
  }
}

// What a tile of many rows asks memory for while it multiplies: `step_lines` more of each panel with each step.
struct Prefetch {
  Panels<kMinTilePanels> panels;
  int first_line, step_lines;
};

// Every decoder with this type of weight shares these, which are most of the code.
template <int kRows, class Weight, int kVectors>
[[gnu::noinline]] void add_expanded(Floats (*sums)[kVectors], const Words (*lines)[kVectors], int steps,
                                    Inputs<Weight> inputs, const Correction<kVectors>& correction,
                                    const Prefetch& ahead) {
  add_stretch<kRows>(
      sums, Expanded<Weight>{}, [&](int line, int v) INLINED { return lines[line][v]; }, steps, inputs, correction,
      [&](int step) INLINED {
        for (int i = 0; i < ahead.step_lines; i++) ahead.panels.fetch(ahead.first_line + step * ahead.step_lines + i);
      });
}

// Stores a step of inputs as factors, and returns a vector whose lanes add up to those.
template <class Weight, class Vector = Floats>
INLINED inline Floats stage_step(const float* from, Weight* to) {
  Floats totals = {};
  UNROLLED for (int i = 0; i < kStepInputs; i += kLanes) {
    const Vector inputs = load(from + i);
    if constexpr (std::is_same_v<Weight, BFloat16>) {
      const Words pairs = narrow(inputs, Vector{});
      std::memcpy(to + i, &pairs, sizeof pairs / 2);
      totals += widen(pairs, 0) + widen(pairs, 1);
    } else {
      store(to + i, inputs);
      totals += inputs;
    }
  }
  return totals;
}

template <class Weight>
class CodedMultiplier {
  static constexpr int kBandBatches = kBandRows / kMaxTileRows;

 public:
  using Staged = Line;

  static int64_t staged_count(const Product& op) {
    const CodedLayout layout(op.weight);
    const int64_t stretches = layout.groups() * ceil_div(layout.group, kStretchInputs);
    return ceil_div(op.rows * (layout.inputs * sizeof(Weight) + stretches * sizeof(float)), kLineBytes);
  }

  CodedMultiplier(const Product& op, Staged* staged)
      : op_(op),
        layout_(op.weight),
        batches_(op.rows, kMaxTileRows),
        columns_(ceil_div(op.weight.outputs, (op.rows <= kFewRows ? kFewPanels : kMinTilePanels) * kPanelOutputs)),
        factors_(reinterpret_cast<Weight*>(staged)),
        totals_(reinterpret_cast<float*>(factors_ + int64_t{op.rows} * layout_.inputs)) {}

  int batches() const { return batches_.count; }
  int tiles() const { return ceil_div(batches_.count, kBandBatches) * columns_; }

  void stage(int batch) const {
    const int first_row = batches_.first(batch), rows = batches_.size(batch), width = op_.weight.inputs;
    const int32_t* order = layout_.order(op_.weight.data);
    for (int row = 0; row < rows; row++) {
      const float* x = input_row(op_, first_row + row);
      for_each_stretch(layout_, [&](Stretch stretch) INLINED {
        const float* from = x + stretch.first_input;
        float gathered[kStretchInputs];
        if (const int count = std::min(stretch.inputs, width - stretch.first_input); order || count < stretch.inputs) {
          for (int i = 0; i < count; i++) gathered[i] = order ? x[order[stretch.first_input + i]] : from[i];
          std::fill(gathered + count, gathered + stretch.inputs, 0.f);
          from = gathered;
        }
        const Inputs<Weight> to = inputs_of(stretch, first_row);
        Floats totals = {};
        for (int i = 0; i < stretch.inputs; i += kStepInputs) {
          totals += stage_step(from + i, to.factors + i * rows + row * kStepInputs);
        }
        to.totals[row] = sum_of(totals);
      });
    }
  }

  void run_tile(int tile) const {
    with_decoder<Weight>(layout_.coding.element, [&]<class Decoder>() {
      if (op_.rows > kFewRows) return multiply_many<Decoder>(tile % columns_, tile / columns_ * kBandBatches);
      with_constant<kFewRows>(op_.rows, [&]<int kRows>() { multiply_few<Decoder, kRows>(tile); });
    });
  }

 private:
  // A tile reads all the rows' inputs for one stretch, and then for the next, so that is how they lie.
  Inputs<Weight> inputs_of(Stretch stretch, int first_row) const {
    return {factors_ + int64_t{stretch.first_input} * op_.rows + first_row * stretch.inputs,
            totals_ + int64_t{stretch.index} * op_.rows + first_row};
  }

  template <int kPanels>
  Panels<kPanels> panels_at(int column) const {
    return {layout_.panel(op_.weight.data, column), int64_t{columns_} * layout_.lines};
  }

  // The first line of codes to ask memory for. Past this tile's, it skips to the next tile's.
  int look_ahead(int first_line) const {
    const int line = first_line + kLookAheadLines;
    return line < layout_.lines ? line : line + layout_.first_code_line;
  }

  // Calls work(stretch, its first line, correction).
  template <class Decoder, int kPanels, class Work>
  INLINED void for_each_corrected(Panels<kPanels> panels, Work work) const {
    Correction<panels.kVectors> correction;
    for_each_stretch(layout_, [&](Stretch stretch) INLINED {
      if (stretch.first_input == stretch.group * layout_.group) {
        read_correction(layout_, panels, stretch.group, Decoder::kUnit, Decoder::kShift, correction);
      }
      work(stretch, layout_.first_code_line + unsigned(stretch.first_input) / Decoder::kInputs, correction);
    });
  }

  template <class Decoder, int kRows>
  [[gnu::noinline]] void multiply_few(int column) const {
    const auto panels = panels_at<kFewPanels>(column);
    const Decoder decoder(layout_.coding.element);
    Floats sums[kRows][panels.kVectors] = {};
    for_each_corrected<Decoder>(panels, [&](Stretch stretch, int first_line, const auto& correction) INLINED {
      const int ahead = look_ahead(first_line);
      const auto line_at = [&](int line, int v) INLINED {
        if (const Line* panel = panels.first + v / kPanelVectors * panels.gap_lines; v % kPanelVectors == 0) {
          prefetch(panel + ahead + line);
          __builtin_prefetch(panel + first_line + line + kNearLines);
        }
        return panels.at(first_line + line, v);
      };
      add_stretch<kRows>(sums, decoder, line_at, stretch.inputs / kStepInputs, inputs_of(stretch, 0), correction,
                         [](int) {});
      asm volatile("" ::"r"(sums) : "memory");  // Keeps these sums in memory, and the registers for the stretch's.
    });
    finish(op_, layout_, column, columns_, kFewPanels, Decoder::kUnit, sums[0], 0, kRows);
  }

  template <class Decoder>
  [[gnu::noinline]] void multiply_many(int column, int first_batch) const {
    constexpr int kParts = Decoder::kInputs / kLineInputs<Weight>;
    const auto panels = panels_at<kMinTilePanels>(column);
    const Decoder decoder(layout_.coding.element);
    const int batches = std::min(kBandBatches, batches_.count - first_batch);
    int first_rows[kBandBatches + 1];
    for (int i = 0; i <= batches; i++) first_rows[i] = batches_.first(first_batch + i);
    const int rows = first_rows[batches] - first_rows[0];

    Floats sums[kBandRows][panels.kVectors];
    std::memset(sums, 0, rows * sizeof sums[0]);
    for_each_corrected<Decoder>(panels, [&](Stretch stretch, int first_line, const auto& correction) INLINED {
      Words expanded[kStretchInputs / kLineInputs<Weight>][panels.kVectors];
      _Pragma("GCC unroll 1") for (int line = 0; line < stretch.inputs / Decoder::kInputs; line++) {
        UNROLLED for (int v = 0; v < panels.kVectors; v++) {
          const auto prepared = decoder.prepare(panels.at(first_line + line, v));
          UNROLLED for (int part = 0; part < kParts; part++) {
            expanded[line * kParts + part][v] = decoder.part(prepared, part);
          }
        }
      }
      Prefetch ahead{panels, look_ahead(first_line), kStepInputs / Decoder::kInputs};
      for (int i = 0; i < batches; i++, ahead.step_lines = 0) {
        with_constant<kMaxTileRows, kLeastBatchRows>(first_rows[i + 1] - first_rows[i], [&]<int kRows>() {
          add_expanded<kRows>(sums + first_rows[i] - first_rows[0], expanded, stretch.inputs / kStepInputs,
                              inputs_of(stretch, first_rows[i]), correction, ahead);
        });
      }
    });
    finish(op_, layout_, column, columns_, kMinTilePanels, Decoder::kUnit, sums[0], first_rows[0], rows);
  }

  const Product& op_;
  const CodedLayout layout_;
  const RowBatches batches_;
  const int columns_;  // Of tiles.
  Weight* const factors_;
  float* const totals_;
};

}  // namespace

void multiply_coded(std::span<const Product> products, Pool& pool) {
  if (products[0].weight.coding.rounds_inputs) return multiply_with<CodedMultiplier<Factor<BFloat16>>>(products, pool);
  multiply_with<CodedMultiplier<float>>(products, pool);
}

void read_coded_row(const Matrix& matrix, int output, float* out) {
  const CodedLayout layout(matrix);
  const Coding& coding = matrix.coding;
  const Line* panel = layout.panel(matrix.data, output / kPanelOutputs);
  const int32_t* order = layout.order(matrix.data);
  const int lane = output % kPanelOutputs, bits = bits_of(coding.element), line_inputs = 32 / bits;
  const auto number = [&](ScaleType type, Field field) {
    return widen_scale(type, panel[field.line].words[lane] << (32 - field.shift - field.bits));
  };
  const float row_scale = std::bit_cast<float>(panel->words[lane]);
  for (int group = 0, input = 0; group < layout.groups(); group++) {
    const float zero = coding.zero_points ? number(ScaleType::kBFloat16, layout.zero(group)) : layout.default_zero();
    const float offset = centre_of(coding.element) - zero, scale = number(coding.scale, layout.scale(group));
    for (const int end = std::min(matrix.inputs, input + layout.group); input < end; input++) {
      const uint32_t word = panel[layout.first_code_line + input / line_inputs].words[lane];
      const int stored = word >> first_bit(input % line_inputs, bits) & ((1 << bits) - 1);
      out[order ? order[input] : input] = (value_of(coding.element, stored) + offset) * scale * row_scale;
    }
  }
}

}  // namespace greenroom::KERNEL_PATH
