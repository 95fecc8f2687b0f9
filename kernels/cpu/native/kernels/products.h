// What the matmuls of plain and of coded weights share.
#pragma once

#include <vector>

#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {

constexpr int kBandRows = 192;  // Keeps a band's inputs in cache while all the panels go by.

inline const float* input_row(const Product& op, int row) { return op.x[op.x_rows ? op.x_rows[row] : row]; }

// Finishes one panel's outputs for some rows, whose results lie end to end.
inline void write_out(const Product& op, const Floats* results, int first_row, int rows, int first_output) {
  const Activations out{op.out[first_row] + first_output, op.out.stride, kPanelOutputs};
  const float* bias = op.bias ? op.bias + first_output : nullptr;
  const bool accumulates = op.accumulate;
  for_each_vector(std::min(kPanelOutputs, op.weight.outputs - first_output), [&](int i, int lanes) INLINED {
    for (int row = 0; row < rows; row++) {
      Floats result = results[row * kPanelVectors + i / kLanes];
      if (bias) result += load_up_to(lanes, bias + i);
      if (accumulates) result += load_up_to(lanes, out[row] + i);
      store_up_to(lanes, out[row] + i, result);
    }
  });
}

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

// Stages every product's inputs, a batch of rows at a time, and then runs their tiles.
template <class M>
void multiply_with(std::span<const Product> products, Pool& pool) {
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
}

void multiply_coded(std::span<const Product> products, Pool&);
void read_coded_row(const Matrix& matrix, int output, float* out);

}  // namespace greenroom::KERNEL_PATH
