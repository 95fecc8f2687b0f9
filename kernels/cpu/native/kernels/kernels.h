// What the kernels share. The files in this folder are compiled once for each path, with KERNEL_PATH set to its name.
#pragma once

#include <algorithm>
#include <span>

#include "operations/core.h"
#include "paths.h"
#include "vector/vector.h"

namespace greenroom::KERNEL_PATH {

// Which adapters change a product.
struct Adapted {
  const Adapter* const* adapters = nullptr;  // For each row. It may be null, and so may any of them.
  const void* whole = nullptr;               // The matrix that they know, if the weight is only a part of it,
  int first_output = 0;                      // from this output on.
};

// The first `rows` rows of `out` become, or gain, those of `x` times the weight, plus the bias if there is one.
struct Product {
  int rows;
  Activations x;
  Matrix weight;
  const float* bias;
  bool accumulate;
  Activations out;
  Adapted adapted = {};
  const int* x_rows = nullptr;  // Which rows of `x` to take, if not the first ones.
};

// Does them all as one job. Their weights have one precision. This uses the pool's scratch memory.
void multiply(std::span<const Product> products, Pool&);

// Adds what their adapters add, which `multiply` does last.
void adapt(std::span<const Product> products, Pool&);

constexpr int kFewRows = 4;  // These are done sooner than another thread can hear of them.

// Calls work(first, end) for each tile of rows.
template <class Work>
void for_each_tile(Pool& pool, int rows, int tile_rows, const Work& work) {
  pool.for_each(ceil_div(rows, tile_rows), [&](int tile, int) {
    work(tile * tile_rows, std::min(rows, (tile + 1) * tile_rows));
  });
}

template <class Work>
void for_each_row(Pool& pool, int rows, const Work& work) {
  for_each_tile(pool, rows, kFewRows, [&](int first, int end) {
    for (int row = first; row < end; row++) work(row);
  });
}

}  // namespace greenroom::KERNEL_PATH
