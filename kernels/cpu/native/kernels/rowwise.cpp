// The operations that make each row from one row.
#include <cmath>

#include "formats.h"
#include "functions.h"
#include "operations/ranks.h"
#include "products.h"

namespace greenroom::KERNEL_PATH {
namespace {

float mean_of(const float* x, int count) {
  Floats sums = {};
  for_each_vector(count, [&](int i, int lanes) INLINED { sums += load_up_to(lanes, x + i); });
  return sum_of(sums) / count;
}

// Norms the span that starts at `first`.
void norm_span(const Norm op, const float* x, float* out, int first) {
  const int span = op.span, offset = first % op.weight_size;
  const float mean = op.centered ? mean_of(x, span) : 0;
  Floats squares = {};
  for_each_vector(span, [&](int i, int lanes) INLINED {
    const Floats part = load_up_to(lanes, x + i, mean) - mean;
    squares = multiply_add(part, part, squares);
  });
  const float scale = 1 / std::sqrt(sum_of(squares) / span + op.epsilon);
  for_each_vector(span, [&](int i, int lanes) INLINED {
    Floats result = (load_up_to(lanes, x + i) - mean) * scale;
    if (op.weight) result *= load_up_to(lanes, op.weight + offset + i);
    if (op.bias) result += load_up_to(lanes, op.bias + offset + i);
    if (op.accumulate) result += load_up_to(lanes, out + i);
    store_up_to(lanes, out + i, result);
  });
}

template <Activation kKind>
void activate_row(int width, const float* x, const float* times, float* out) {
  for_each_vector(width, [&](int i, int lanes) INLINED {
    const Floats result = activate(kKind, load_up_to(lanes, x + i));
    store_up_to(lanes, out + i, times ? result * load_up_to(lanes, times + i) : result);
  });
}

void embed_row(const Matrix& table, int index, float scale, float* out) {
  if (table.precision == Precision::kCoded) {
    read_coded_row(table, index, out);
  } else {
    with_matrix_type(table.precision, [&]<class T>() {
      Format<T>::read_row(static_cast<const T*>(table.data), index, table.inputs, out);
    });
  }
  for (int i = 0; i < table.inputs; i++) out[i] *= scale;
}

}  // namespace

template <>
void run(const Embed& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
    embed_row(op.table, op.by_position ? step.tokens[row].position : step.tokens[row].id, op.scale, op.out[row]);
  });
}

template <>
void run(const EmbedOwn& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
    const int index = step.tokens[row].id - op.first_token;
    if (index >= 0 && index < op.table.outputs) embed_row(op.table, index, op.scale, op.out[row]);
  });
}

template <>
void run(const Norm& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(op.rows), [&](int row) {
    for (int first = 0; first < op.x.width; first += op.span)
      norm_span(op, op.x[row] + first, op.out[row] + first, first);
  });
}

template <>
void run(const Activate& op, Step& step, Pool& pool) {
  with_constant<int(Activation::kLast), 0>(int(op.kind), [&]<int kKind>() {
    for_each_row(pool, step.count(op.rows), [&](int row) {
      activate_row<Activation(kKind)>(op.out.width, op.x[row], op.times[row], op.out[row]);
    });
  });
}

template <>
void run(const Combine& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(op.rows), [&](int row) {
    const bool spreads = op.y.width == 1, multiplies = op.multiply;
    for_each_vector(op.out.width, [=, xs = op.x[row], ys = op.y[row], out = op.out[row]](int i, int lanes) INLINED {
      const Floats x = load_up_to(lanes, xs + i), y = spreads ? broadcast(*ys) : load_up_to(lanes, ys + i);
      store_up_to(lanes, out + i, multiplies ? x * y : x + y);
    });
  });
}

template <>
void run(const PositionScales& op, Step& step, Pool&) {
  for (int row = 0; row < step.count(Rows::kTokens); row++) {
    *op.out[row] = 1 + op.factor * std::log1p(double((step.tokens[row].position + 1) / op.period));
  }
}

template <>
void run(const KeepSampled& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(Rows::kSamples), [&](int row) {
    std::copy_n(op.x[step.sampled_rows[row]], op.x.width, op.out[row]);
  });
}

}  // namespace greenroom::KERNEL_PATH
