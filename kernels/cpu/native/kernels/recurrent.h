// What the recurrent operations share. A tile takes one strip of the state's columns through all of one chunk's tokens.
// Columns never mix, and a strip is contiguous in its slot and small enough to stay in the first-level cache meanwhile.
#pragma once

#include <type_traits>
#include <vector>

#include "functions.h"
#include "kernels.h"
#include "operations/recurrent.h"

namespace greenroom::KERNEL_PATH {

// max(x, 0) + log(1 + t), where t = exp(-|x|). That logarithm is 2 atanh(z), whose series is short as z is under 1/3.
inline Floats softplus(Floats x) {
  const Floats t = exp2(max(x, -x) * -kLog2E), z = t / (2 + t), square = z * z;
  Floats series = broadcast(2.f / 15);
  for (const float coefficient : {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f}) {
    series = multiply_add(series, square, broadcast(coefficient));
  }
  return multiply_add(series, z, max(Floats{}, x));
}

// The log2 of what a step of 1 leaves of the state.
inline Floats rate_from(Floats log_rate) { return exp_of_negative(-log_rate) * -kLog2E; }

// The rows that a tile will read lie too far apart for the hardware to guess. It is inlined for the same reason as the
// other `prefetch`.
[[gnu::always_inline]] inline void prefetch(const float* from, int count) {
  constexpr int kCacheLineFloats = 16;
  for (int i = 0; i < count; i += kCacheLineFloats) __builtin_prefetch(from + i);
}

// Some columns of one head, for the rows of one chunk.
struct Strip {
  int first_row, end_row, head, first_column;
  const float* source;  // The state, as [depth][columns]. It may be `target`.
  float* target;
};

// Calls work(strip, columns) for each strip of each chunk. `columns` is a constant for a whole strip, so that
// the compiler drops the checks for a tail there.
template <int kColumns, class Work>
void for_each_strip(const Step& step, Pool& pool, const StateSlots& state, int width, int heads, const Work& work) {
  std::vector<int> first_rows;
  for (size_t row = 0; row < step.tokens.size(); row += step.tokens[row].chunk->tokens.size()) {
    first_rows.push_back(row);
  }
  const int head_columns = width / heads, head_strips = ceil_div(head_columns, kColumns), strips = heads * head_strips;
  const int64_t depth = state.elements / width;
  pool.for_each(first_rows.size() * strips, [&](int tile, int) {
    const int first_row = first_rows[tile / strips], head = tile % strips / head_strips;
    const int skipped = tile % head_strips * kColumns, columns = std::min(kColumns, head_columns - skipped);
    const int first_column = head * head_columns + skipped;
    const Chunk& chunk = *step.tokens[first_row].chunk;
    const auto in_slot = [&](int which) { return state[chunk.page_tables[state.group][which]] + first_column * depth; };
    float* target = in_slot(1);
    if (chunk.start == 0) std::fill_n(target, columns * depth, 0.f);
    const int end_row = first_row + chunk.tokens.size();
    const Strip strip{first_row, end_row, head, first_column, chunk.start == 0 ? target : in_slot(0), target};
    if (columns == kColumns) return work(strip, std::integral_constant<int, kColumns>{});
    work(strip, columns);
  });
}

}  // namespace greenroom::KERNEL_PATH
