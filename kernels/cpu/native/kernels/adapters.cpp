// Adds each row's adapter to the products of a job: x times `down` for all of them, and then that times `up`.
// Rows that share an adapter share their reads of it. Each sum is two chains that no other row touches.
#include "operations/adapters.h"

#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kChains = 2;  // A few rows of one panel are too few to hide a multiply-add's latency.
// Rows of activations are often a multiple of 4 KB apart, and more than these would not fit one set of the cache.
constexpr int kBatchRows = std::clamp(rows_that_fit(kChains), 1, 6);
constexpr int kTileLines = 512;  // About so many lines of a factor are a tile.
constexpr int kLookAheadBytes = 2048, kOutputsAhead = 4 * kPanelOutputs;

// A patch, and a few of a product's rows that have it.
struct Batch {
  const Product* product;
  const Patch* patch;
  Precision precision;
  int count, rows[kBatchRows];
  int64_t first_inner;  // Where its rows of x times `down` lie.

  int inner_width() const { return round_up(patch->rank, kPanelOutputs); }
};

struct Tile {
  int batch, first_panel, end_panel;
};

template <class T, class Line>
INLINED inline Floats add_line(Floats sum, Line weights, const Factor<T>* inputs) {
  if constexpr (std::is_same_v<Factor<T>, BFloat16>) {
    return pair_dot(weights, broadcast_word(inputs), sum);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    sum = multiply_add(broadcast(inputs[0]), widen(weights, 0), sum);
    return multiply_add(broadcast(inputs[1]), widen(weights, 1), sum);
  } else {
    return multiply_add(broadcast(*inputs), (Floats)weights, sum);
  }
}

// Adds staged rows times some panels of a factor to the rows at `out`, in whole panels.
template <class T, int kRows>
[[gnu::noinline]] void add_panels(const char* next, int64_t lines, int panels, const Factor<T>* staged, int64_t stride,
                                  float* const* out) {
  for (int output = 0; output < panels * kPanelOutputs; output += kPanelOutputs) {
    UNROLLED for (int row = 0; row < kRows; row++) __builtin_prefetch(out[row] + output + kOutputsAhead, 1);
    Floats sums[kChains][kRows][kPanelVectors] = {};
    const auto add = [&](int chain, int64_t line) INLINED {
      prefetch(next + kLookAheadBytes);
      UNROLLED for (int v = 0; v < kPanelVectors; v++) {
        const Words weights = load<Words>(next + v * sizeof(Words));
        UNROLLED for (int row = 0; row < kRows; row++) {
          Floats& sum = sums[chain][row][v];
          sum = add_line<T>(sum, weights, staged + row * stride + line * kLineInputs<T>);
        }
      }
      next += kLineBytes;
    };
    for (int64_t line = 0; line + 1 < lines; line += kChains) add(0, line), add(1, line + 1);
    if (lines % kChains) add(0, lines - 1);
    UNROLLED for (int row = 0; row < kRows; row++) {
      UNROLLED for (int v = 0; v < kPanelVectors; v++) {
        float* to = out[row] + output + v * kLanes;
        store(to, load(to) + (sums[0][row][v] + sums[1][row][v]));
      }
    }
  }
}

// A few rows' inputs, and where the results for a tile's first output go.
struct Operands {
  int rows;
  const float* x[kBatchRows];
  float* out[kBatchRows];
};

// Adds the rows times `outputs` outputs of a factor, from a panel on.
template <class T>
void add_product(Operands operands, const void* factor, int inputs, int first_panel, int outputs, float* scratch) {
  const int64_t lines = panel_lines<T>(inputs), stride = round_up(inputs, kStagedInputs);
  const auto panel_at = [&](int panel) {
    return static_cast<const char*>(factor) + (first_panel + panel) * lines * kLineBytes;
  };
  for (int ahead = 0; ahead < kLookAheadBytes; ahead += kLineBytes) prefetch(panel_at(0) + ahead);
  auto* staged = reinterpret_cast<Factor<T>*>(scratch);
  const int rows = operands.rows, whole = outputs / kPanelOutputs, rest = outputs % kPanelOutputs;
  for (int row = 0; row < rows; row++) stage(1, inputs, [&](int) { return operands.x[row]; }, staged + row * stride);
  const auto add = [&](int panel, int panels, float* const* out) {
    with_constant<kBatchRows>(rows, [&]<int kRows>() {
      add_panels<T, kRows>(panel_at(panel), lines, panels, staged, stride, out);
    });
  };
  add(0, whole, operands.out);
  if (rest == 0) return;
  // What follows a patch's last output is another thread's.
  float last[kBatchRows][kPanelOutputs] = {}, *last_rows[kBatchRows];
  for (int row = 0; row < rows; row++) last_rows[row] = last[row];
  add(whole, 1, last_rows);
  for (int row = 0; row < rows; row++) {
    for (int i = 0; i < rest; i++) operands.out[row][whole * kPanelOutputs + i] += last[row][i];
  }
}

template <class T>
void shrink(const Batch& batch, Tile tile, float* inner, float* scratch) {
  const Product& product = *batch.product;
  const int outputs = (tile.end_panel - tile.first_panel) * kPanelOutputs;
  Operands operands{batch.count, {}, {}};
  for (int row = 0; row < batch.count; row++) {
    operands.x[row] = product.x[product.x_rows ? product.x_rows[batch.rows[row]] : batch.rows[row]];
    operands.out[row] = inner + row * batch.inner_width() + tile.first_panel * kPanelOutputs;
    std::fill_n(operands.out[row], outputs, 0.f);
  }
  add_product<T>(operands, batch.patch->down, batch.patch->inputs, tile.first_panel, outputs, scratch);
  for (float* out : std::span(operands.out, batch.count)) {
    for (int i = 0; i < outputs; i += kLanes) store(out + i, load(out + i) * batch.patch->scale);
  }
}

template <class T>
void expand(const Batch& batch, Tile tile, const float* inner, float* scratch) {
  const Product& product = *batch.product;
  const Patch& patch = *batch.patch;
  const int start = patch.first_output - product.adapted.first_output, first = tile.first_panel * kPanelOutputs;
  const int end = std::min({tile.end_panel * kPanelOutputs, patch.outputs, product.weight.outputs - start});
  Operands operands{batch.count, {}, {}};
  for (int row = 0; row < batch.count; row++) {
    operands.x[row] = inner + row * batch.inner_width();
    operands.out[row] = product.out[batch.rows[row]] + start + first;
  }
  add_product<T>(operands, patch.up, patch.rank, tile.first_panel, end - first, scratch);
}

class Job {
 public:
  void add(const Product& product) {
    const auto [adapters, whole, first_output] = product.adapted;
    std::vector<std::pair<const Adapter*, int>> rows;
    for (int row = 0; row < product.rows; row++) {
      if (adapters[row]) rows.emplace_back(adapters[row], row);
    }
    std::sort(rows.begin(), rows.end());
    for (auto first = rows.begin(), end = first; first != rows.end(); first = end) {
      const Adapter& adapter = *first->first;
      end = std::find_if(first, rows.end(), [&](const auto& row) { return row.first != &adapter; });
      const auto patches = adapter.patches_of(whole ? whole : product.weight.data, first_output, product.weight.outputs);
      const RowBatches batches(end - first, kBatchRows);
      for (int index = 0; index < batches.count; index++) {
        for (const Patch& patch : patches) {
          Batch batch{&product, &patch, adapter.precision(), batches.size(index), {}, inner_floats_};
          for (int row = 0; row < batch.count; row++) batch.rows[row] = first[batches.first(index) + row].second;
          add(batch);
        }
      }
    }
  }

  void run(Pool& pool) const {
    if (batches_.empty()) return;
    float* inner = pool.scratch<float>(inner_floats_ + pool.threads() * staged_floats_);
    const auto for_each = [&](const std::vector<Tile>& tiles, auto work) {
      pool.for_each(tiles.size(), [&](int index, int thread) {
        const Batch& batch = batches_[tiles[index].batch];
        float* scratch = inner + inner_floats_ + thread * staged_floats_;
        with_stored_type(batch.precision, [&]<class T>() {
          work.template operator()<T>(batch, tiles[index], inner + batch.first_inner, scratch);
        });
      });
    };
    for_each(shrinking_, []<class T>(const auto&... arguments) { shrink<T>(arguments...); });
    for_each(expanding_, []<class T>(const auto&... arguments) { expand<T>(arguments...); });
  }

 private:
  void add(const Batch& batch) {
    const Patch& patch = *batch.patch;
    const auto cut = [&](std::vector<Tile>& tiles, int outputs, int inputs) {
      const int panels = ceil_div(outputs, kPanelOutputs), step = ceil_div(kTileLines, panel_lines<BFloat16>(inputs));
      for (int panel = 0; panel < panels; panel += step) {
        tiles.push_back({int(batches_.size()), panel, std::min(panels, panel + step)});
      }
      staged_floats_ = std::max(staged_floats_, batch.count * round_up(inputs, kStagedInputs));
    };
    cut(shrinking_, patch.rank, patch.inputs);
    cut(expanding_, patch.outputs, patch.rank);
    inner_floats_ += batch.count * batch.inner_width();
    batches_.push_back(batch);
  }

  std::vector<Batch> batches_;
  std::vector<Tile> shrinking_, expanding_;
  int64_t inner_floats_ = 0, staged_floats_ = 0;
};

}  // namespace

void adapt(std::span<const Product> products, Pool& pool) {
  Job job;
  for (const Product& product : products) {
    if (product.adapted.adapters) job.add(product);
  }
  job.run(pool);
}

}  // namespace greenroom::KERNEL_PATH
