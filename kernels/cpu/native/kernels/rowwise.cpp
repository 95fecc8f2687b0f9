// The operations that make each row from one row.
#include <cmath>

#include "formats.h"
#include "kernels.h"

namespace greenroom::KERNEL_PATH {

void run(const Embed& op, Step& step, Pool& pool) {
  with_matrix_type(op.table.precision, [&]<class T>() {
    for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
      Format<T>::read_row(static_cast<const T*>(op.table.data), step.tokens[row].id, op.out.width, op.out[row]);
    });
  });
}

void run(const RmsNorm& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(op.rows), [&](int row) {
    const int width = op.x.width;
    const float *x = op.x[row], *weight = op.weight;
    float* out = op.out[row];
    Floats squares = {};
    for (int i = 0; i < width; i += kLanes) {
      const Floats part = load_up_to(width - i, x + i);
      squares = multiply_add(part, part, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / width + op.epsilon);
    for (int i = 0; i < width; i += kLanes) {
      store_up_to(width - i, out + i, load_up_to(width - i, x + i) * scale * load_up_to(width - i, weight + i));
    }
  });
}

void run(const SiluGate& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(op.rows), [&](int row) {
    const int width = op.out.width;
    const float *gates = op.gate[row], *ups = op.up[row];
    float* out = op.out[row];
    for (int i = 0; i < width; i += kLanes) {
      const Floats gate = load_up_to(width - i, gates + i);
      const Floats decay = exp2(-max(broadcast(-127), gate * kLog2E));
      store_up_to(width - i, out + i, gate / (1 + decay) * load_up_to(width - i, ups + i));
    }
  });
}

void run(const KeepSampled& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(Rows::kSamples), [&](int row) {
    std::copy_n(op.x[step.sampled_rows[row]], op.x.width, op.out[row]);
  });
}

}  // namespace greenroom::KERNEL_PATH
