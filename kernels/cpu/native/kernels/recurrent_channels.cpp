// The recurrent operations whose columns each have weights of their own: the convolution and Mamba's scan.
#include "recurrent.h"

namespace greenroom::KERNEL_PATH {

constexpr int kChannelStrip = 128;

template <>
void run(const Convolve& op, Step& step, Pool& pool) {
  const int width = op.x.width, window = op.state.elements / width;
  for_each_strip<kChannelStrip>(step, pool, op.state, width, 1, [&](const Strip strip, auto columns, int) {
    const auto input = [&](int row) -> const float* {
      const int offset = row - strip.first_row;
      return offset < 0 ? strip.source + (window + offset) * columns : op.x[row] + strip.first_column;
    };
    const float *weight = op.weight + strip.first_column, *bias = op.bias ? op.bias + strip.first_column : nullptr;
    for (int row = strip.first_row; row < strip.end_row; row++) {
      if (row + 2 < strip.end_row) prefetch(input(row + 2), columns);
      const float* inputs[Convolve::kMaxTaps];
      for (int tap = 0; tap <= window; tap++) inputs[tap] = input(row - window + tap);
      float* out = op.out[row] + strip.first_column;
      for (int i = 0; i < columns; i += kLanes) {
        const int left = columns - i;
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
  float* const scratch = pool.scratch<float>(size_t(pool.threads()) * key_dim * kChannelStrip);
  for_each_strip<kChannelStrip>(step, pool, op.state, width, 1, [&](const Strip strip, auto columns, int thread) {
    float* const rates = scratch + thread * key_dim * kChannelStrip;
    for (int dim = 0; dim < key_dim; dim++) {
      const float* log_rates = op.log_rates + dim * width + strip.first_column;
      for (int i = 0; i < columns; i += kLanes) {
        store(rates + dim * kChannelStrip + i, rate_from(load_up_to(columns - i, log_rates + i)));
      }
    }
    for (int row = strip.first_row; row < strip.end_row; row++) {
      if (row + 1 < strip.end_row) {
        prefetch(op.x[row + 1] + strip.first_column, columns);
        prefetch(op.steps[row + 1] + strip.first_column, columns);
      }
      const float *key = op.keys[row], *query = op.queries[row];
      const float* from = row == strip.first_row ? strip.source : strip.target;
      // A pass of its own, as a softplus is one long chain that the scan would have to wait for.
      Floats steps[kChannelStrip / kLanes];
      for (int i = 0; i < columns; i += kLanes) {
        steps[i / kLanes] = softplus(load_up_to(columns - i, op.steps[row] + strip.first_column + i));
      }
      for (int i = 0; i < columns; i += kLanes) {
        const int left = columns - i, column = strip.first_column + i;
        const Floats x = load_up_to(left, op.x[row] + column), size = steps[i / kLanes], update = size * x;
        Floats answer = x * load_up_to(left, op.skip + column);
        for (int dim = 0; dim < key_dim; dim++) {
          const Floats kept = exp2(size * load(rates + dim * kChannelStrip + i));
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
