// The recurrent operations whose columns each have weights of their own: the convolution and Mamba's scan.
#include "recurrent.h"

namespace greenroom::KERNEL_PATH {

constexpr int kConvolvedStrip = 512, kScannedStrip = 128;

template <>
void run(const Convolve& op, Step& step, Pool& pool) {
  const int width = op.x.width, window = op.state.elements / width;
  for_each_strip<kConvolvedStrip>(step, pool, op.state, width, 1, [&](const Strip strip, auto columns) {
    const auto input = [&](int row) -> const float* {
      const int offset = row - strip.first_row;
      return offset < 0 ? strip.source + (window + offset) * columns : op.x[row] + strip.first_column;
    };
    const float *weight = op.weight + strip.first_column, *bias = op.bias ? op.bias + strip.first_column : nullptr;
    for (int row = strip.first_row; row < strip.end_row; row++) {
      const int later_row = std::min(row + 1, strip.end_row - 1);
      const float *later_in = input(later_row), *later_out = op.out[later_row] + strip.first_column;
      const float* inputs[Convolve::kMaxTaps];
      for (int tap = 0; tap <= window; tap++) inputs[tap] = input(row - window + tap);
      float* out = op.out[row] + strip.first_column;
      for (int i = 0; i < columns; i += kLanes) {
        const int left = columns - i;
        __builtin_prefetch(later_in + i);
        __builtin_prefetch(later_out + i);
        Floats sum = bias ? load_up_to(left, bias + i) : Floats{};
        for (int tap = 0; tap <= window; tap++) {
          sum = multiply_add(load_up_to(left, inputs[tap] + i), load_up_to(left, weight + tap * width + i), sum);
        }
        store_up_to(left, out + i, silu(sum));
      }
    }
    // Oldest first, so that a window that moves within its slot overwrites only what it has read.
    for (int i = 0; i < window; i++) {
      std::copy_n(input(strip.end_row - window + i), int(columns), strip.target + i * columns);
    }
  });
}

template <>
void run(const SelectiveScan& op, Step& step, Pool& pool) {
  const int width = op.x.width, key_dim = op.keys.width;
  const int strips = ceil_div(width, kScannedStrip), strip_elements = key_dim * kScannedStrip;
  // The rates are worked out once for all the chunks, and laid out as the state is.
  float* const all_rates = pool.scratch<float>(size_t(strips) * strip_elements);
  pool.for_each(key_dim, [&](int dim, int) {
    for (int i = 0; i < width; i += kLanes) {
      float* to = all_rates + i / kScannedStrip * strip_elements + dim * kScannedStrip + i % kScannedStrip;
      store(to, rate_from(load_up_to(width - i, op.log_rates + dim * width + i)));
    }
  });
  for_each_strip<kScannedStrip>(step, pool, op.state, width, 1, [&](const Strip strip, auto columns) {
    const float* rates = all_rates + strip.first_column * key_dim;
    for (int row = strip.first_row; row < strip.end_row; row++) {
      if (row + 1 < strip.end_row) {
        prefetch(op.x[row + 1] + strip.first_column, columns);
        prefetch(op.steps[row + 1] + strip.first_column, columns);
      }
      const float *key = op.keys[row], *query = op.queries[row];
      const float* from = row == strip.first_row ? strip.source : strip.target;
      const float* ahead = row + 1 == strip.end_row ? strip.source + strip_elements : from;
      // A pass of its own, as a softplus is one long chain that the scan would have to wait for.
      Floats steps[kScannedStrip / kLanes];
      for (int i = 0; i < columns; i += kLanes) {
        steps[i / kLanes] = softplus(load_up_to(columns - i, op.steps[row] + strip.first_column + i));
      }
      for (int i = 0; i < columns; i += kLanes) {
        const int left = columns - i, column = strip.first_column + i;
        const Floats x = load_up_to(left, op.x[row] + column), size = steps[i / kLanes], update = size * x;
        Floats answer = x * load_up_to(left, op.skip + column);
        for (int dim = 0; dim < key_dim; dim++) {
          __builtin_prefetch(ahead + i * key_dim + dim * kLanes);
          const Floats kept = exp2(size * load(rates + dim * kScannedStrip + i));
          const Floats state = multiply_add(load_up_to(left, from + dim * columns + i), kept, update * key[dim]);
          store_up_to(left, strip.target + dim * columns + i, state);
          answer = multiply_add(state, broadcast(query[dim]), answer);
        }
        store_up_to(left, op.out[row] + column, answer);
      }
    }
  });
}

}  // namespace greenroom::KERNEL_PATH
