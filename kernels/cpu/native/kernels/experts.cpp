// Mixtures of experts: the choice of experts for each row, and then matmuls over the rows that chose each.
#include "operations/experts.h"

#include <numeric>

#include "functions.h"
#include "kernels.h"
#include "operations/ranks.h"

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

// The gate's outputs are followed by the up projection's. `out` may be `gates`.
void apply_gate(const Gating& gating, const float* gates, int width, float weight, float* out) {
  const float* ups = gates + width;
  for (int i = 0; i < width; i += kLanes) {
    const Floats gate = load_up_to(width - i, gates + i) * weight, up = load_up_to(width - i, ups + i) * weight;
    store_up_to(width - i, out + i, gated(gating, gate, up));
  }
}

struct Wave {
  int first, end;
};

// Visits are numbered in the order of their experts, so a row meets its experts in rising order however the waves fall.
struct Visits {
  Visits(const Choices& choices, int rows, const Adapter* const* adapters)
      : starts(choices.among + 1), of_choice(rows * choices.top) {
    const std::span experts(choices.experts, of_choice.size());
    for (const int expert : experts) {
      if (expert >= 0) starts[expert]++;
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    choice_of.resize(count()), row_of.resize(count());
    for (int choice = experts.size(); choice-- > 0;) {
      if (experts[choice] < 0) continue;
      const int visit = of_choice[choice] = --starts[experts[choice]];
      choice_of[visit] = choice, row_of[visit] = choice / choices.top;
    }
    if (adapters) {
      for (const int row : row_of) adapter_of.push_back(adapters[row]);
    }
  }

  int count() const { return starts.back(); }

  // It ends between two experts if it can, or the second wave would read an expert's weights again.
  Wave wave_from(int first) const {
    const int most = first + MixExperts::kWaveVisits;
    const int boundary = *std::prev(std::upper_bound(starts.begin(), starts.end(), most));
    return {first, boundary > first ? boundary : most};
  }

  // set_input(product, visit) gives a product the inputs from that visit on.
  template <class SetInput>
  void project(Wave wave, const Projections& projections, Activations out, Pool& pool, SetInput set_input) const {
    std::vector<Product> products;
    for (int expert = 0; expert < std::ssize(starts) - 1; expert++) {
      const int first = std::max(starts[expert], wave.first), end = std::min(starts[expert + 1], wave.end);
      if (first >= end) continue;
      Matrix weight = projections.first;
      weight.data = static_cast<char*>(weight.data) + expert * projections.stride_bytes;
      const float* bias = projections.bias ? projections.bias + int64_t{expert} * weight.outputs : nullptr;
      products.push_back({end - first, {}, weight, bias, false, {out[first - wave.first], out.stride, out.width}});
      if (!adapter_of.empty()) products.back().adapted = {&adapter_of[first]};
      set_input(products.back(), first);
    }
    multiply(products, pool);
  }

  std::vector<int> starts;  // Each expert's first visit, and then the number of visits.
  std::vector<int> of_choice, choice_of, row_of;
  std::vector<const Adapter*> adapter_of;  // Empty if no row has one.
};

void add_results(const MixExperts& op, const Visits& visits, Wave wave, int row) {
  const int width = op.out.width, top = op.choices.top;
  float* out = op.out[row];
  if (wave.first == 0 && !op.accumulate) std::fill_n(out, width, 0.f);
  for (int choice = row * top; choice < (row + 1) * top; choice++) {
    const int visit = visits.of_choice[choice];
    if (visit < wave.first || visit >= wave.end) continue;
    const float *result = op.results[visit - wave.first], weight = op.weighs_input ? 1 : op.choices.weights[choice];
    for (int i = 0; i < width; i += kLanes) {
      store_up_to(width - i, out + i, load_up_to(width - i, out + i) + load_up_to(width - i, result + i) * weight);
    }
  }
}

}  // namespace

template <>
void run(const Route& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(op.rows), [&](int row) { route_row(op, row); });
}

template <>
void run(const MixExperts& op, Step& step, Pool& pool) {
  const int rows = step.count(op.rows), inner = op.inner.width / 2;
  const Visits visits(op.choices, rows, step.adapters(op.rows));
  for (Wave wave = visits.wave_from(0); wave.first < visits.count(); wave = visits.wave_from(wave.end)) {
    visits.project(wave, op.gate_and_up, op.inner, pool, [&](Product& product, int first) {
      product.x = op.x, product.x_rows = &visits.row_of[first];
    });
    for_each_row(pool, wave.end - wave.first, [&](int i) {
      const float weight = op.weighs_input ? op.choices.weights[visits.choice_of[wave.first + i]] : 1;
      apply_gate(op.gating, op.inner[i], inner, weight, op.inner[i]);
    });
    visits.project(wave, op.down, op.results, pool, [&](Product& product, int first) {
      product.x = {op.inner[first - wave.first], op.inner.stride, inner};
    });
    for_each_row(pool, rows, [&](int row) { add_results(op, visits, wave, row); });
  }
}

template <>
void run(const ProjectChoices& op, Step& step, Pool& pool) {
  const int rows = op.pooled_rows ? *op.pooled_rows : step.count(op.rows);
  const Visits visits(op.choices, rows, op.pooled_rows ? nullptr : step.adapters(op.rows));
  for (Wave wave = visits.wave_from(0); wave.first < visits.count(); wave = visits.wave_from(wave.end)) {
    visits.project(wave, op.projections, op.wave, pool, [&](Product& product, int first) {
      product.x = op.x, product.x_rows = &(op.gates ? visits.row_of : visits.choice_of)[first];
    });
    for_each_row(pool, wave.end - wave.first, [&](int i) {
      const int choice = visits.choice_of[wave.first + i];
      const float weight = op.weighs ? op.choices.weights[choice] : 1;
      if (op.gates) return apply_gate(op.gating, op.wave[i], op.out.width, weight, op.out[choice]);
      std::transform(op.wave[i], op.wave[i] + op.out.width, op.out[choice], [=](float x) { return x * weight; });
    });
  }
}

}  // namespace greenroom::KERNEL_PATH
