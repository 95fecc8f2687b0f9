// out = x times a packed matrix. A thread takes a few panels at a time, and runs a band of rows past them.
#include "formats.h"
#include "kernels.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kBandRows = 192;        // Keeps a band's inputs in cache while all the panels go by.
constexpr int kLookAheadBytes = 640;  // For a single batch, which does little but wait for memory.

// Weights to ask memory for while a tile is computed: `stride_bytes` further for each line, in each panel.
struct Prefetch {
  const char* next;
  int64_t stride_bytes;
};

template <class T>
class Multiplier {
  using F = Format<T>;
  static constexpr int kTileRows = rows_that_fit(kMinTilePanels, F::kSums);

 public:
  Multiplier(const Matmul& op, int rows, Pool& pool)
      : op_(op),
        batches_(rows, kTileRows),
        blocks_(ceil_div(op.weight.inputs, F::kInputs)),
        lines_(blocks_ * F::kBlockLines),
        staged_(pool.scratch<typename F::Staged>(rows * blocks_)) {}

  void run(Pool& pool) const {
    pool.for_each(batches_.count, [&](int batch, int) {
      const auto row_at = [&](int row) { return op_.x[batches_.first(batch) + row]; };
      F::stage_rows(batches_.size(batch), op_.x.width, row_at, inputs_of(batch));
    });
    const int panels = panels_that_fit(ceil_div(batches_.rows, batches_.count), F::kSums);
    if (panels > 2) return run_tiles<panels_that_fit(1, F::kSums)>(pool);
    panels == 2 ? run_tiles<2>(pool) : run_tiles<kMinTilePanels>(pool);
  }

 private:
  typename F::Staged* inputs_of(int batch) const { return staged_ + batches_.first(batch) * blocks_; }

  const char* panel_at(int panel) const {
    return static_cast<const char*>(op_.weight.data) + panel * lines_ * kLineBytes;
  }

  // A tile's panels lie far apart, so that each is followed in memory by its counterpart in the next tile.
  int columns_of(int panels) const { return ceil_div(op_.weight.outputs, panels * kPanelOutputs); }

  template <int kPanels>
  void run_tiles(Pool& pool) const {
    constexpr int kBandBatches = kBandRows / kTileRows;
    const int columns = columns_of(kPanels);
    pool.for_each(ceil_div(batches_.count, kBandBatches) * columns, [&](int tile, int) {
      const int panel = tile % columns, first_batch = tile / columns * kBandBatches;
      const int batches = std::min(kBandBatches, batches_.count - first_batch);
      for (int i = 0; i < batches; i++) {
        with_constant<rows_that_fit(kPanels, F::kSums)>(batches_.size(first_batch + i), [&]<int kRows>() {
          multiply<kRows, kPanels>(first_batch + i, panel, plan_prefetch(panel, i, batches));
        });
      }
    });
  }

  // Several batches each fetch a part of the next tile's weights, so that memory works as evenly as the core does.
  Prefetch plan_prefetch(int panel, int batch, int batches) const {
    if (batches == 1) return {panel_at(panel) + kLookAheadBytes, kLineBytes};
    const int64_t stride_bytes = ceil_div(kLineBytes, batches);
    return {panel_at(panel + 1) + batch * lines_ * stride_bytes, stride_bytes};
  }

  template <int kRows, int kPanels>
  [[gnu::noinline]] void multiply(int batch, int first_panel, Prefetch prefetch) const {
    const int64_t blocks = blocks_, columns = columns_of(kPanels), gap_bytes = columns * lines_ * kLineBytes;
    const T* panels[kPanels];
    UNROLLED for (int p = 0; p < kPanels; p++) {
      panels[p] = reinterpret_cast<const T*>(panel_at(first_panel + p * columns));
    }
    const typename F::Staged* inputs = inputs_of(batch);

    Floats sums[kRows][kPanels * kPanelVectors] = {};
    for (int64_t block = 0; block < blocks; block++) {
      F::add_block(sums, panels, block, inputs + block * kRows, [&]() INLINED {
        UNROLLED for (int p = 0; p < kPanels; p++) __builtin_prefetch(prefetch.next + p * gap_bytes);
        prefetch.next += prefetch.stride_bytes;
      });
    }

    UNROLLED for (int p = 0; p < kPanels; p++) {
      Floats results[kRows][kPanelVectors];
      UNROLLED for (int row = 0; row < kRows; row++) {
        UNROLLED for (int v = 0; v < kPanelVectors; v++) results[row][v] = sums[row][p * kPanelVectors + v];
      }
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

  const Matmul& op_;
  const RowBatches batches_;
  const int64_t blocks_, lines_;  // In a panel.
  typename F::Staged* const staged_;
};

}  // namespace

void multiply(const Matmul& op, int rows, Pool& pool) {
  if (rows == 0) return;
  with_matrix_type(op.weight.precision, [&]<class T>() { Multiplier<T>(op, rows, pool).run(pool); });
}

void run(const Matmul& op, Step& step, Pool& pool) { multiply(op, step.count(op.rows), pool); }

}  // namespace greenroom::KERNEL_PATH
