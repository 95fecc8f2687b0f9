// Mixtures of experts: the choice of experts for each row, and then matmuls over the rows that chose each.
#include "operations/experts.h"

#include <numeric>

#include "functions.h"
#include "kernels.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kMaxExperts = Routing::kMaxExperts;

// A NaN ranks first, so that the order is total, and so that it reaches the result, where it is noticed.
float as_key(float number) { return number == number ? number : kInfinity; }

// Moves the best `count` of the candidates to their front, and sorts those by number.
void keep_best(std::span<int> candidates, int count, const float* keys) {
  const auto is_better = [&](int a, int b) { return keys[a] != keys[b] ? keys[a] > keys[b] : a < b; };
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(), is_better);
  std::sort(candidates.begin(), candidates.begin() + count);
}

void softmax(const float* logits, int count, float* scores) {
  const float peak = *std::max_element(logits, logits + count);
  Floats totals = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats powers = exp2((load_up_to(count - i, logits + i, -kInfinity) - peak) * kLog2E);
    store(scores + i, powers);
    totals += powers;
  }
  const float total = sum_of(totals);
  for (int i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / total);
}

// Lists the experts of the best groups, and returns how many those are.
int list_open_experts(const Routing& routing, const float* keys, int count, int* experts) {
  const int size = count / routing.groups;
  float group_keys[kMaxExperts];
  int groups[kMaxExperts];
  for (int group = 0; group < routing.groups; group++) {
    float best = -kInfinity, second = -kInfinity;
    for (const float key : std::span(keys + group * size, size)) {
      second = std::max(second, std::min(best, key)), best = std::max(best, key);
    }
    groups[group] = group, group_keys[group] = routing.group_best == 2 ? as_key(best + second) : best;
  }
  keep_best({groups, groups + routing.groups}, routing.top_groups, group_keys);
  for (int i = 0; i < routing.top_groups; i++, experts += size) std::iota(experts, experts + size, groups[i] * size);
  return routing.top_groups * size;
}

void route_row(const Route& op, int row) {
  const Routing& routing = op.routing;
  const int count = op.logits.width, top = routing.top;
  const float* logits = op.logits[row];
  float scores[kMaxExperts], keys[kMaxExperts];
  if (routing.sigmoid) {
    for (int i = 0; i < count; i += kLanes) store(scores + i, sigmoid(load_up_to(count - i, logits + i)));
  } else {
    softmax(logits, count, scores);
  }
  for (int i = 0; i < count; i++) keys[i] = as_key(op.correction ? scores[i] + op.correction[i] : logits[i]);

  int experts[kMaxExperts];
  keep_best({experts, experts + list_open_experts(routing, keys, count, experts)}, top, keys);
  float total = 0;
  for (int i = 0; i < top; i++) total += scores[experts[i]];
  for (int i = 0; i < top; i++) {
    const int expert = experts[i];
    const float weight = routing.normalize ? scores[expert] / (total + 1e-20f) : scores[expert];
    op.out.experts[row * top + i] = expert;
    op.out.weights[row * top + i] = weight * routing.scale * (op.scales ? op.scales[expert] : 1);
  }
}

Floats gated(const Gating& gating, Floats gate, Floats up) {
  if (gating.limit == 0) return activate(gating.kind, gate) * up;
  const Floats limit = broadcast(gating.limit);
  gate = gate > limit ? limit : gate;
  return gate * sigmoid(gating.alpha * gate) * (max(-limit, up > limit ? limit : up) + 1);
}

// Visits are numbered in the order of their experts, so a row meets its experts in rising order however the waves fall.
class Mixer {
 public:
  Mixer(const MixExperts& op, int rows, const Adapter* const* adapters, Pool& pool)
      : op_(op),
        pool_(pool),
        rows_(rows),
        starts_(op.choices.among + 1),
        visit_of_choice_(rows * op.choices.top),
        row_of_visit_(visit_of_choice_.size()),
        weight_of_visit_(visit_of_choice_.size()) {
    const Choices& choices = op.choices;
    for (int choice = 0; choice < rows * choices.top; choice++) starts_[choices.experts[choice]]++;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int choice = rows * choices.top; choice-- > 0;) {
      const int visit = visit_of_choice_[choice] = --starts_[choices.experts[choice]];
      row_of_visit_[visit] = choice / choices.top, weight_of_visit_[visit] = choices.weights[choice];
    }
    if (adapters) {
      for (const int row : row_of_visit_) adapter_of_visit_.push_back(adapters[row]);
    }
  }

  void run() const {
    for (Wave wave = wave_from(0); wave.first < starts_.back(); wave = wave_from(wave.end)) {
      project(wave, op_.gate_and_up, op_.inner, [&](Product& product, int first) {
        product.x = op_.x, product.x_rows = &row_of_visit_[first];
      });
      for_each_row(pool_, wave.end - wave.first, [&](int i) { apply_gate(op_.inner[i], wave.first + i); });
      project(wave, op_.down, op_.results, [&](Product& product, int first) {
        product.x = {op_.inner[first - wave.first], op_.inner.stride, op_.inner.width / 2};
      });
      for_each_row(pool_, rows_, [&](int row) { add_results(wave, row); });
    }
  }

 private:
  struct Wave {
    int first, end;
  };

  // It ends between two experts if it can, or the second wave would read an expert's weights again.
  Wave wave_from(int first) const {
    const int most = first + MixExperts::kWaveVisits;
    const int boundary = *std::prev(std::upper_bound(starts_.begin(), starts_.end(), most));
    return {first, boundary > first ? boundary : most};
  }

  // set_input(product, visit) gives a product the inputs from that visit on.
  template <class SetInput>
  void project(Wave wave, const Projections& projections, Activations out, SetInput set_input) const {
    std::vector<Product> products;
    for (int expert = 0; expert < op_.choices.among; expert++) {
      const int first = std::max(starts_[expert], wave.first), end = std::min(starts_[expert + 1], wave.end);
      if (first >= end) continue;
      Matrix weight = projections.first;
      weight.data = static_cast<char*>(weight.data) + expert * projections.stride_bytes;
      const float* bias = projections.bias ? projections.bias + int64_t{expert} * weight.outputs : nullptr;
      products.push_back({end - first, {}, weight, bias, false, {out[first - wave.first], out.stride, out.width}});
      if (!adapter_of_visit_.empty()) products.back().adapted = {&adapter_of_visit_[first]};
      set_input(products.back(), first);
    }
    multiply(products, pool_);
  }

  // The result takes the gate's place.
  void apply_gate(float* gates, int visit) const {
    const int width = op_.inner.width / 2;
    const float *ups = gates + width, weight = op_.weighs_input ? weight_of_visit_[visit] : 1;
    for (int i = 0; i < width; i += kLanes) {
      const Floats gate = load_up_to(width - i, gates + i) * weight, up = load_up_to(width - i, ups + i) * weight;
      store_up_to(width - i, gates + i, gated(op_.gating, gate, up));
    }
  }

  void add_results(Wave wave, int row) const {
    const int width = op_.out.width, top = op_.choices.top;
    float* out = op_.out[row];
    if (wave.first == 0 && !op_.accumulate) std::fill_n(out, width, 0.f);
    for (const int visit : std::span(visit_of_choice_).subspan(row * top, top)) {
      if (visit < wave.first || visit >= wave.end) continue;
      const float *result = op_.results[visit - wave.first], weight = op_.weighs_input ? 1 : weight_of_visit_[visit];
      for (int i = 0; i < width; i += kLanes) {
        store_up_to(width - i, out + i, load_up_to(width - i, out + i) + load_up_to(width - i, result + i) * weight);
      }
    }
  }

  const MixExperts& op_;
  Pool& pool_;
  const int rows_;
  std::vector<int> starts_;  // Each expert's first visit, and then the number of visits.
  std::vector<int> visit_of_choice_, row_of_visit_;
  std::vector<float> weight_of_visit_;
  std::vector<const Adapter*> adapter_of_visit_;  // Empty if no row has one.
};

}  // namespace

template <>
void run(const Route& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(op.rows), [&](int row) { route_row(op, row); });
}

template <>
void run(const MixExperts& op, Step& step, Pool& pool) {
  Mixer(op, step.count(op.rows), step.adapters(op.rows), pool).run();
}

}  // namespace greenroom::KERNEL_PATH
