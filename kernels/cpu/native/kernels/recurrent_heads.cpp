// The recurrent operations in which each head's state is a matrix: Mamba-2's scan and the gated delta rule.
#include <cmath>

#include "recurrent.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

// With keys of 128, a strip of 32 columns is half of a first-level cache.
constexpr int kHeadStrip = std::min(32, 4 * kLanes), kHeadVectors = kHeadStrip / kLanes;

// What one token does to one head.
struct Gates {
  float step, kept;
  float strength, key_scale, query_scale;  // For the delta rule.
};

// Works out every head's gates, once for all of its strips. finish(row, gates) may add to a row's.
template <class Finish>
const Gates* open_gates(const HeadScan& scan, float min_step, float max_step, Step& step, Pool& pool, Finish finish) {
  const int heads = scan.steps.width, rows = step.count(Rows::kTokens);
  Gates* const gates = pool.scratch<Gates>(size_t(rows) * heads);
  for_each_row(pool, rows, [&](int row) {
    for (int head = 0; head < heads; head += kLanes) {
      const int left = heads - head;
      Floats steps = softplus(load_up_to(left, scan.steps[row] + head) + load_up_to(left, scan.step_bias + head));
      steps = -max(broadcast(-max_step), -max(broadcast(min_step), steps));
      const Floats kept = exp2(steps * rate_from(load_up_to(left, scan.log_rates + head)));
      for (int lane = 0; lane < std::min(kLanes, left); lane++) {
        gates[row * heads + head + lane] = {steps[lane], kept[lane], 0, 0, 0};
      }
    }
    finish(row, gates + row * heads);
  });
  return gates;
}

float inverse_length(const float* x, int count) {
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats part = load_up_to(count - i, x + i);
    squares = multiply_add(part, part, squares);
  }
  return 1 / std::sqrt(sum_of(squares) + 1e-6f);
}

// A value for each of a strip's columns.
struct Across {
  Floats vectors[kHeadVectors] = {};

  Floats& operator[](int v) { return vectors[v]; }
};

// One strip of a head's state, which is a matrix with a row for each dimension of a key.
template <class Columns>
class HeadStrip {
 public:
  HeadStrip(const HeadScan& scan, const Strip& strip, Columns columns)
      : scan_(scan),
        strip_(strip),
        columns_(columns),
        key_dim_(scan.keys.width / scan.groups),
        first_key_(strip.head / (scan.steps.width / scan.groups) * key_dim_) {}

  INLINED Floats value(int row, int v) const { return read(scan_.values[row] + strip_.first_column, v); }

  INLINED void put(int row, int v, Floats result) const { write(scan_.out[row] + strip_.first_column, v, result); }

  // The first token's key times the state before it.
  INLINED Across recall_first() const {
    const float* key = scan_.keys[strip_.first_row] + first_key_;
    Across recalled;
    for (int dim = 0; dim < key_dim_; dim++) {
      UNROLLED for (int v = 0; v < kHeadVectors; v++) {
        recalled[v] = multiply_add(broadcast(key[dim]), read(strip_.source + dim * columns_, v), recalled[v]);
      }
    }
    return recalled;
  }

  // state = state * kept + outer(key, update). Returns query @ state. The same pass can find the next token's key times
  // the state, by the arithmetic of recall_first.
  template <bool kRecalls>
  INLINED Across advance(int row, float kept, Across update, Across* recalled = nullptr) const {
    const float *key = scan_.keys[row] + first_key_, *query = scan_.queries[row] + first_key_;
    const float* next_key = key + scan_.keys.stride;
    const float* from = row == strip_.first_row ? strip_.source : strip_.target;
    float* to = strip_.target;
    // After its last token, a thread usually goes on to the next strip in the slot.
    const float* ahead = row + 1 == strip_.end_row ? strip_.source + key_dim_ * columns_ : to;
    if (row + 2 < strip_.end_row) {
      prefetch(scan_.keys[row + 2] + first_key_, key_dim_);
      prefetch(scan_.queries[row + 2] + first_key_, key_dim_);
      prefetch(scan_.values[row + 2] + strip_.first_column, columns_);
    }
    Across answer, next;
    for (int dim = 0, key_dim = key_dim_; dim < key_dim; dim++, from += columns_, to += columns_, ahead += columns_) {
      if constexpr (!kRecalls) prefetch(ahead, columns_);
      const Floats key_part = broadcast(key[dim]), query_part = broadcast(query[dim]);
      const Floats next_part = broadcast(kRecalls ? next_key[dim] : 0);
      UNROLLED for (int v = 0; v < kHeadVectors; v++) {
        const Floats state = multiply_add(key_part, update[v], read(from, v) * kept);
        write(to, v, state);
        answer[v] = multiply_add(query_part, state, answer[v]);
        if constexpr (kRecalls) next[v] = multiply_add(next_part, state, next[v]);
      }
    }
    if constexpr (kRecalls) *recalled = next;
    return answer;
  }

 private:
  INLINED Floats read(const float* from, int v) const { return load_up_to(columns_ - v * kLanes, from + v * kLanes); }
  INLINED void write(float* to, int v, Floats x) const { store_up_to(columns_ - v * kLanes, to + v * kLanes, x); }

  const HeadScan& scan_;
  const Strip strip_;
  const Columns columns_;
  const int key_dim_, first_key_;
};

}  // namespace

template <>
void run(const GroupedScan& op, Step& step, Pool& pool) {
  const HeadScan& scan = op.scan;
  const int heads = scan.steps.width;
  const Gates* all_gates = open_gates(scan, op.min_step, op.max_step, step, pool, [](int, Gates*) {});
  for_each_strip<kHeadStrip>(step, pool, scan.state, scan.out.width, heads, [&](const Strip strip, auto columns) {
    const HeadStrip state(scan, strip, columns);
    const float skip = op.skip[strip.head];
    for (int row = strip.first_row; row < strip.end_row; row++) {
      const Gates gates = all_gates[row * heads + strip.head];
      Across update;
      UNROLLED for (int v = 0; v < kHeadVectors; v++) update[v] = state.value(row, v) * gates.step;
      Across answer = state.template advance<false>(row, gates.kept, update);
      UNROLLED for (int v = 0; v < kHeadVectors; v++) state.put(row, v, answer[v] + state.value(row, v) * skip);
    }
  });
}

// Keys and queries are used as they are. The factors that would give them a length of 1 go on what they multiply.
template <>
void run(const DeltaRule& op, Step& step, Pool& pool) {
  const HeadScan& scan = op.scan;
  const int heads = scan.steps.width, group_heads = heads / scan.groups, key_dim = scan.keys.width / scan.groups;
  const Gates* all_gates = open_gates(scan, 0, kInfinity, step, pool, [&](int row, Gates* gates) {
    for (int group = 0; group < scan.groups; group++) {
      const float key_scale = inverse_length(scan.keys[row] + group * key_dim, key_dim);
      const float query_scale = inverse_length(scan.queries[row] + group * key_dim, key_dim) / std::sqrt(key_dim);
      for (int head = group * group_heads; head < (group + 1) * group_heads; head++) {
        gates[head].strength = sigmoid(broadcast(op.strengths[row][head]))[0];
        gates[head].key_scale = key_scale;
        gates[head].query_scale = query_scale;
      }
    }
  });
  for_each_strip<kHeadStrip>(step, pool, scan.state, scan.out.width, heads, [&](const Strip strip, auto columns) {
    const HeadStrip state(scan, strip, columns);
    Across recalled = state.recall_first();
    for (int row = strip.first_row; row < strip.end_row; row++) {
      const Gates gates = all_gates[row * heads + strip.head];
      Across update;
      UNROLLED for (int v = 0; v < kHeadVectors; v++) {
        const Floats error = state.value(row, v) - recalled[v] * (gates.kept * gates.key_scale);
        update[v] = error * (gates.strength * gates.key_scale);
      }
      Across answer = row + 1 < strip.end_row ? state.template advance<true>(row, gates.kept, update, &recalled)
                                              : state.template advance<false>(row, gates.kept, update);
      UNROLLED for (int v = 0; v < kHeadVectors; v++) state.put(row, v, answer[v] * gates.query_scale);
    }
  });
}

}  // namespace greenroom::KERNEL_PATH
