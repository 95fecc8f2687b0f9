// out = x times a packed matrix. A thread takes a few panels at a time, and runs a band of rows past them.
#include "formats.h"
#include "products.h"

namespace greenroom::KERNEL_PATH {
namespace {

// Weights to ask memory for while a tile is computed: `stride_bytes` further for each line, in each panel.
struct Prefetch {
  const char* next;
  int64_t stride_bytes;
};

template <class T>
class Multiplier {
  using F = Format<T>;
  static constexpr int kTileRows = rows_that_fit(kMinTilePanels, F::kSums), kBandBatches = kBandRows / kTileRows;

 public:
  using Staged = typename F::Staged;

  static int64_t staged_count(const Product& op) { return op.rows * ceil_div(op.weight.inputs, F::kInputs); }

  Multiplier(const Product& op, Staged* staged)
      : op_(op),
        batches_(op.rows, kTileRows),
        panels_(panels_that_fit(ceil_div(op.rows, batches_.count), F::kSums)),
        blocks_(ceil_div(op.weight.inputs, F::kInputs)),
        lines_(panel_lines<T>(op.weight.inputs)),
        staged_(staged) {}

  int batches() const { return batches_.count; }
  int tiles() const { return ceil_div(batches_.count, kBandBatches) * columns_of(panels_); }

  void stage(int batch) const {
    const auto row_at = [&, first = batches_.first(batch)](int row) { return input_row(op_, first + row); };
    F::stage_rows(batches_.size(batch), op_.x.width, row_at, inputs_of(batches_.first(batch)));
  }

  void run_tile(int tile) const {
    if (panels_ > 2) return run_tile<panels_that_fit(1, F::kSums)>(tile);
    panels_ == 2 ? run_tile<2>(tile) : run_tile<kMinTilePanels>(tile);
  }

 private:
  typename F::Staged* inputs_of(int first_row) const { return staged_ + first_row * blocks_; }

  const char* panel_at(int panel) const {
    return static_cast<const char*>(op_.weight.data) + panel * lines_ * kLineBytes;
  }

  // A tile's panels lie far apart, so that each is followed in memory by its counterpart in the next tile.
  int columns_of(int panels) const { return ceil_div(op_.weight.outputs, panels * kPanelOutputs); }

  template <int kPanels>
  void run_tile(int tile) const {
    const int columns = columns_of(kPanels), panel = tile % columns, first_batch = tile / columns * kBandBatches;
    const int batches = std::min(kBandBatches, batches_.count - first_batch);
    // Fewer rows would have taken more panels, and batches differ by one row at most.
    constexpr int kLeastRows = kPanels == kMaxTilePanels ? 1 : std::max(1, rows_that_fit(2 * kPanels, F::kSums));
    for (int i = 0, first_row = batches_.first(first_batch), end_row; i < batches; i++, first_row = end_row) {
      end_row = batches_.first(first_batch + i + 1);
      with_constant<rows_that_fit(kPanels, F::kSums), kLeastRows>(end_row - first_row, [&]<int kRows>() {
        multiply<kRows, kPanels>(first_row, panel, plan_prefetch(panel, i, batches));
      });
    }
  }

  // Several batches each fetch a part of the next tile's weights, so that memory works as evenly as the core does.
  Prefetch plan_prefetch(int panel, int batch, int batches) const {
    if (batches == 1) return {panel_at(panel) + F::kLookAheadBytes, kLineBytes};
    const int64_t stride_bytes = ceil_div(kLineBytes, batches);
    return {panel_at(panel + 1) + batch * lines_ * stride_bytes, stride_bytes};
  }

  template <int kRows, int kPanels>
  [[gnu::noinline]] void multiply(int first_row, int first_panel, Prefetch ahead) const {
    const int64_t columns = columns_of(kPanels), gap_bytes = columns * lines_ * kLineBytes;
    const T* panels[kPanels];
    UNROLLED for (int p = 0; p < kPanels; p++) {
      panels[p] = reinterpret_cast<const T*>(panel_at(first_panel + p * columns));
      // Many rows' results don't stay in cache, and the sums take long enough to hide fetching them.
      UNROLLED for (int row = 0; row < kRows; row++) {
        prefetch(op_.out[first_row + row] + (first_panel + p * columns) * kPanelOutputs);
      }
    }

    Floats sums[kRows][kPanels * kPanelVectors] = {};
    F::add_panels(sums, panels, op_.weight.inputs, inputs_of(first_row), [&]() INLINED {
      UNROLLED for (int p = 0; p < kPanels; p++) prefetch(ahead.next + p * gap_bytes);
      ahead.next += ahead.stride_bytes;
    });

    UNROLLED for (int p = 0; p < kPanels; p++) {
      Floats results[kRows][kPanelVectors];
      UNROLLED for (int row = 0; row < kRows; row++) {
        UNROLLED for (int v = 0; v < kPanelVectors; v++) results[row][v] = sums[row][p * kPanelVectors + v];
      }
      if constexpr (requires { F::add_exceptions; })
        F::add_exceptions(results, kRows, panels[p], op_.weight.inputs, inputs_of(first_row));
      write_rows(results, first_row, kRows, (first_panel + p * columns) * kPanelOutputs);
    }
  }

  [[gnu::noinline]] void write_rows(const Floats (*results)[kPanelVectors], int first_row, int rows, int output) const {
    write_out(op_, *results, first_row, rows, output);
  }

  const Product& op_;
  const RowBatches batches_;
  const int panels_;              // In a tile.
  const int64_t blocks_, lines_;  // In a panel.
  Staged* const staged_;
};

}  // namespace

void multiply(std::span<const Product> products, Pool& pool) {
  if (products.empty()) return;
  if (const Precision precision = products[0].weight.precision; precision == Precision::kCoded) {
    multiply_coded(products, pool);
  } else {
    with_matrix_type(precision, [&]<class T>() { multiply_with<Multiplier<T>>(products, pool); });
  }
  adapt(products, pool);
}

template <>
void run(const Matmul& op, Step& step, Pool& pool) {
  const Product product{step.count(op.rows), op.x, op.weight, op.bias, op.accumulate, op.out, {step.adapters(op.rows)}};
  multiply({&product, 1}, pool);
}

}  // namespace greenroom::KERNEL_PATH
