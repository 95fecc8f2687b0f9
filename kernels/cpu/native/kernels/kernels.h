// The kernels of one path. The files in this folder are compiled once for each, with KERNEL_PATH set to its name.
#pragma once

#include <algorithm>

#include "operations.h"
#include "pool.h"
#include "vector/vector.h"

namespace greenroom::KERNEL_PATH {

void run(const Embed&, Step&, Pool&);
void run(const Matmul&, Step&, Pool&);
void run(const RmsNorm&, Step&, Pool&);
void run(const SiluGate&, Step&, Pool&);
void run(const RopeAngles&, Step&, Pool&);
void run(const RopeAndStore&, Step&, Pool&);
void run(const Attend&, Step&, Pool&);
void run(const KeepSampled&, Step&, Pool&);
void run(const Sample&, Step&, Pool&);

void multiply(const Matmul&, int rows, Pool&);

int64_t spin_multiply_adds();  // Returns how many floating-point operations it did.

// Calls work(row) for each row. A few rows are done sooner than another thread can hear of them.
template <class Work>
void for_each_row(Pool& pool, int rows, const Work& work) {
  constexpr int kTileRows = 4;
  pool.for_each(ceil_div(rows, kTileRows), [&](int tile, int) {
    for (int row = tile * kTileRows; row < std::min(rows, (tile + 1) * kTileRows); row++) work(row);
  });
}

}  // namespace greenroom::KERNEL_PATH
