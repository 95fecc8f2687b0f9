// out = x times a packed matrix. A thread takes a few panels at a time, and runs a band of rows past them.
#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kBandBlocks = 32;       // Keeps a band's inputs in cache while all the panels go by.
constexpr int kLookAheadBytes = 768;  // For a single block, which does little but wait for memory.

// Weights to ask memory for while a tile is computed: `stride_bytes` further for each line, in each panel.
struct Prefetch {
  const char* next;
  int64_t stride_bytes;
};

template <class T>
class Multiplier {
 public:
  // Where the path multiplies bfloat16 pairs, inputs are rounded to bfloat16 as well.
  using Input = std::conditional_t<kHasPairDot, T, float>;

  Multiplier(const Matmul& op, int rows, Pool& pool)
      : op_(op),
        blocks_(rows, kMaxTileRows),
        lines_(ceil_div(op.weight.inputs, kLineInputs<T>)),
        staged_(pool.scratch<Input>(rows * lines_ * kLineInputs<T>)) {}

  void run(Pool& pool) const {
    pool.for_each(blocks_.count, [&](int block, int) {
      const auto row_at = [&](int row) { return op_.x[blocks_.first(block) + row]; };
      stage<T>(blocks_.size(block), op_.x.width, row_at, inputs_of(block));
    });
    const int panels = panels_that_fit(ceil_div(blocks_.rows, blocks_.count));
    if (panels > 2) return run_tiles<panels_that_fit(1)>(pool);
    panels == 2 ? run_tiles<2>(pool) : run_tiles<kMinTilePanels>(pool);
  }

 private:
  Input* inputs_of(int block) const { return staged_ + blocks_.first(block) * lines_ * kLineInputs<T>; }

  const T* panel_at(int panel) const {
    return static_cast<const T*>(op_.weight.data) + panel * lines_ * kLineElements<T>;
  }

  template <int kPanels>
  void run_tiles(Pool& pool) const {
    const int columns = ceil_div(op_.weight.outputs, kPanels * kPanelOutputs);
    pool.for_each(ceil_div(blocks_.count, kBandBlocks) * columns, [&](int tile, int) {
      const int panel = tile % columns * kPanels, first_block = tile / columns * kBandBlocks;
      const int blocks = std::min(kBandBlocks, blocks_.count - first_block);
      for (int i = 0; i < blocks; i++) {
        with_constant<rows_that_fit(kPanels)>(blocks_.size(first_block + i), [&]<int kRows>() {
          multiply<kRows, kPanels>(first_block + i, panel, plan_prefetch(panel, kPanels, i, blocks));
        });
      }
    });
  }

  // Several blocks each fetch a part of the next tile's weights, so that memory works as evenly as the core does.
  Prefetch plan_prefetch(int panel, int panels, int block, int blocks) const {
    if (blocks == 1) return {reinterpret_cast<const char*>(panel_at(panel)) + kLookAheadBytes, kLineBytes};
    const int64_t stride_bytes = ceil_div(kLineBytes, blocks);
    return {reinterpret_cast<const char*>(panel_at(panel + panels)) + block * lines_ * stride_bytes, stride_bytes};
  }

  template <int kRows, int kPanels>
  [[gnu::noinline]] void multiply(int block, int first_panel, Prefetch prefetch) const {
    const int64_t lines = lines_;
    const T* panels[kPanels];
    UNROLLED for (int p = 0; p < kPanels; p++) panels[p] = panel_at(first_panel + p);
    const Input* inputs = inputs_of(block);

    Floats sums[kRows][kPanels * kPanelVectors] = {};
    for (int64_t line = 0; line < lines; line++) {
      UNROLLED for (int p = 0; p < kPanels; p++) __builtin_prefetch(prefetch.next + p * lines * kLineBytes);
      prefetch.next += prefetch.stride_bytes;
      add_line(sums, panels, line, inputs + line * kRows * kLineInputs<T>);
    }

    float results[kRows][kPanels * kPanelOutputs];
    UNROLLED for (int row = 0; row < kRows; row++) {
      UNROLLED for (int v = 0; v < kPanels * kPanelVectors; v++) store(results[row] + v * kLanes, sums[row][v]);
    }
    write_out(results[0], blocks_.first(block), kRows, first_panel * kPanelOutputs, kPanels * kPanelOutputs);
  }

  void write_out(const float* results, int first_row, int rows, int first_output, int outputs) const {
    const int wanted = std::min(outputs, op_.weight.outputs - first_output);
    for (int row = 0; row < rows; row++) {
      float* out = op_.out[first_row + row] + first_output;
      for (int i = 0; i < wanted; i += kLanes) {
        Floats result = load(results + row * outputs + i);
        if (op_.bias) result += load_up_to(wanted - i, op_.bias + first_output + i);
        if (op_.accumulate) result += load_up_to(wanted - i, out + i);
        store_up_to(wanted - i, out + i, result);
      }
    }
  }

  const Matmul& op_;
  const RowBlocks blocks_;
  const int64_t lines_;
  Input* const staged_;
};

}  // namespace

void multiply(const Matmul& op, int rows, Pool& pool) {
  if (rows == 0) return;
  with_stored_type(op.weight.precision, [&]<class T>() { Multiplier<T>(op, rows, pool).run(pool); });
}

void run(const Matmul& op, Step& step, Pool& pool) { multiply(op, step.count(op.rows), pool); }

}  // namespace greenroom::KERNEL_PATH
