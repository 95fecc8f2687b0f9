// Adds each row's adapter to the products of a job: x times `down` for all of them, and then that times `up`.
// Rows that share an adapter share their reads of it. Each sum is two chains that no other row touches.
#include "operations/adapters.h"

#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kChains = 2;  // A few rows of one panel are too few to hide a multiply-add's latency.
constexpr int kBatchRows = std::max(1, rows_that_fit(kChains));
constexpr int kTileLines = 512;  // About so many lines of a factor are a tile.
constexpr int kLookAheadBytes = 2048;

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

// Multiplies the rows at row_at(row) by a tile's panels of a factor. Calls write(row, output, vector) with the results.
template <class T, int kRows, class Row, class Write>
void multiply_panels(const void* factor, int inputs, Tile tile, Row row_at, float* scratch, Write write) {
  const int64_t lines = panel_lines<T>(inputs), stride = round_up(inputs, kStagedInputs);
  const char* next = static_cast<const char*>(factor) + tile.first_panel * lines * kLineBytes;
  for (int ahead = 0; ahead < kLookAheadBytes; ahead += kLineBytes) prefetch(next + ahead);
  auto* staged = reinterpret_cast<Factor<T>*>(scratch);
  for (int row = 0; row < kRows; row++) stage(1, inputs, [&](int) { return row_at(row); }, staged + row * stride);

  for (int panel = tile.first_panel; panel < tile.end_panel; panel++) {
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
        write(row, panel * kPanelOutputs + v * kLanes, sums[0][row][v] + sums[1][row][v]);
      }
    }
  }
}

template <class T, int kRows>
void shrink(const Batch& batch, Tile tile, float* inner, float* scratch) {
  const Product& product = *batch.product;
  const auto row_at = [&](int row) {
    return product.x[product.x_rows ? product.x_rows[batch.rows[row]] : batch.rows[row]];
  };
  const auto write = [&](int row, int output, Floats sums) INLINED {
    store(inner + row * batch.inner_width() + output, sums * batch.patch->scale);
  };
  multiply_panels<T, kRows>(batch.patch->down, batch.patch->inputs, tile, row_at, scratch, write);
}

template <class T, int kRows>
void expand(const Batch& batch, Tile tile, const float* inner, float* scratch) {
  const Product& product = *batch.product;
  const int first = batch.patch->first_output - product.adapted.first_output;
  const int outputs = std::min(batch.patch->outputs, product.weight.outputs - first);
  float* out[kRows];
  for (int row = 0; row < kRows; row++) out[row] = product.out[batch.rows[row]] + first;
  const auto write = [&](int row, int output, Floats sums) INLINED {
    store_up_to(outputs - output, out[row] + output, load_up_to(outputs - output, out[row] + output) + sums);
  };
  const auto row_at = [&](int row) { return inner + row * batch.inner_width(); };
  multiply_panels<T, kRows>(batch.patch->up, batch.patch->rank, tile, row_at, scratch, write);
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
          with_constant<kBatchRows>(batch.count, [&]<int kRows>() {
            work.template operator()<T, kRows>(batch, tiles[index], inner + batch.first_inner, scratch);
          });
        });
      });
    };
    for_each(shrinking_, []<class T, int kRows>(const auto&... arguments) { shrink<T, kRows>(arguments...); });
    for_each(expanding_, []<class T, int kRows>(const auto&... arguments) { expand<T, kRows>(arguments...); });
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
