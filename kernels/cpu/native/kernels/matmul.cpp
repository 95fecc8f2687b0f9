// out = x times a packed matrix. A thread takes a few panels at a time, and runs a band of rows past them.
#include "formats.h"
#include "kernels.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kBandRows = 192;  // Keeps a band's inputs in cache while all the panels go by.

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
    const auto row_at = [&, first = batches_.first(batch)](int row) {
      return op_.x[op_.x_rows ? op_.x_rows[first + row] : first + row];
    };
    F::stage_rows(batches_.size(batch), op_.x.width, row_at, inputs_of(batch));
  }

  void run_tile(int tile) const {
    if (panels_ > 2) return run_tile<panels_that_fit(1, F::kSums)>(tile);
    panels_ == 2 ? run_tile<2>(tile) : run_tile<kMinTilePanels>(tile);
  }

 private:
  typename F::Staged* inputs_of(int batch) const { return staged_ + batches_.first(batch) * blocks_; }

  const char* panel_at(int panel) const {
    return static_cast<const char*>(op_.weight.data) + panel * lines_ * kLineBytes;
  }

  // A tile's panels lie far apart, so that each is followed in memory by its counterpart in the next tile.
  int columns_of(int panels) const { return ceil_div(op_.weight.outputs, panels * kPanelOutputs); }

  template <int kPanels>
  void run_tile(int tile) const {
    const int columns = columns_of(kPanels), panel = tile % columns, first_batch = tile / columns * kBandBatches;
    const int batches = std::min(kBandBatches, batches_.count - first_batch);
    for (int i = 0; i < batches; i++) {
      with_constant<rows_that_fit(kPanels, F::kSums)>(batches_.size(first_batch + i), [&]<int kRows>() {
        multiply<kRows, kPanels>(first_batch + i, panel, plan_prefetch(panel, i, batches));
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
  [[gnu::noinline]] void multiply(int batch, int first_panel, Prefetch ahead) const {
    const int64_t columns = columns_of(kPanels), gap_bytes = columns * lines_ * kLineBytes;
    const T* panels[kPanels];
    UNROLLED for (int p = 0; p < kPanels; p++) {
      panels[p] = reinterpret_cast<const T*>(panel_at(first_panel + p * columns));
    }

    Floats sums[kRows][kPanels * kPanelVectors] = {};
    F::add_panels(sums, panels, op_.weight.inputs, inputs_of(batch), [&]() INLINED {
      UNROLLED for (int p = 0; p < kPanels; p++) prefetch(ahead.next + p * gap_bytes);
      ahead.next += ahead.stride_bytes;
    });

    UNROLLED for (int p = 0; p < kPanels; p++) {
      Floats results[kRows][kPanelVectors];
      UNROLLED for (int row = 0; row < kRows; row++) {
        UNROLLED for (int v = 0; v < kPanelVectors; v++) results[row][v] = sums[row][p * kPanelVectors + v];
      }
      if constexpr (requires { F::add_exceptions; })
        F::add_exceptions(results, kRows, panels[p], op_.weight.inputs, inputs_of(batch));
      write_out(results, batches_.first(batch), kRows, (first_panel + p * columns) * kPanelOutputs);
    }
  }

  void write_out(const Floats (*results)[kPanelVectors], int first_row, int rows, int first_output) const {
    const int wanted = std::min(kPanelOutputs, op_.weight.outputs - first_output);
    for (int row = 0; row < rows; row++) {
      float* out = op_.out[first_row + row] + first_output;
      for (int i = 0; i < wanted; i += kLanes) {
        Floats result = results[row][i / kLanes];
        if (op_.bias) result += load_up_to(wanted - i, op_.bias + first_output + i);
        if (op_.accumulate) result += load_up_to(wanted - i, out + i);
        store_up_to(wanted - i, out + i, result);
      }
    }
  }

  const Product& op_;
  const RowBatches batches_;
  const int panels_;              // In a tile.
  const int64_t blocks_, lines_;  // In a panel.
  Staged* const staged_;
};

// One job for the pool, of the parts that each multiplier has.
template <class Multipliers, class Count, class Work>
void for_each_part(Pool& pool, const Multipliers& multipliers, Count count, Work work) {
  std::vector<int> starts{0};
  for (const auto& multiplier : multipliers) starts.push_back(starts.back() + count(multiplier));
  pool.for_each(starts.back(), [&](int part, int) {
    const int index = std::upper_bound(starts.begin(), starts.end(), part) - starts.begin() - 1;
    work(multipliers[index], part - starts[index]);
  });
}

}  // namespace

void multiply(std::span<const Product> products, Pool& pool) {
  if (products.empty()) return;
  with_matrix_type(products[0].weight.precision, [&]<class T>() {
    using M = Multiplier<T>;
    int64_t count = 0;
    for (const Product& product : products) count += M::staged_count(product);
    auto* staged = pool.scratch<typename M::Staged>(count + 1);
    std::vector<M> multipliers;
    for (const Product& product : products) {
      if (product.rows > 0) multipliers.emplace_back(product, staged);
      staged += M::staged_count(product);
    }
    for_each_part(pool, multipliers, [](const M& m) { return m.batches(); }, [](const M& m, int i) { m.stage(i); });
    for_each_part(pool, multipliers, [](const M& m) { return m.tiles(); }, [](const M& m, int i) { m.run_tile(i); });
  });
  adapt(products, pool);
}

template <>
void run(const Matmul& op, Step& step, Pool& pool) {
  const Product product{step.count(op.rows), op.x, op.weight, op.bias, op.accumulate, op.out, {step.adapters(op.rows)}};
  multiply({&product, 1}, pool);
}

}  // namespace greenroom::KERNEL_PATH
