// From a row of logits to a token. One thread does a whole row.
#include <cmath>
#include <span>

#include "kernels.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr double kGreedyBelowTemperature = 1e-5;

struct Candidate {
  float logit;
  int token;

  // The likelier comes first, and of equals the lower id.
  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

// Counter-based noise: a function of (seed, choice, position, token) with no state, built on SplitMix64's mixer.
class Noise {
 public:
  Noise(const Sampling& sampling, int position) : key_(mix(mix(mix(0, sampling.seed), sampling.choice), position)) {}

  // Strictly between 0 and 1.
  double uniform(int token) const { return (static_cast<int64_t>(mix(key_, token) >> 12) + 0.5) * 0x1p-52; }

 private:
  static uint64_t mix(uint64_t key, uint64_t counter) {
    uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t key_;
};

class RowSampler {
 public:
  static int64_t scratch_floats(int vocab) { return 3 * round_up(vocab, kLanes); }

  RowSampler(const float* logits, int vocab, float* scratch)
      : logits_(logits),
        vocab_(vocab),
        weights_(scratch),
        candidates_(reinterpret_cast<Candidate*>(scratch + round_up(vocab, kLanes))) {}

  void pick(const Sampling& sampling, int position, Pick& pick) {
    if (!find_peak()) return;
    const bool greedy = sampling.temperature < kGreedyBelowTemperature;
    pick.token = greedy ? std::find(logits_, logits_ + vocab_, peak_) - logits_ : draw(sampling, position);
    if (sampling.top_logprobs < 0) return;

    const double log_total = std::log(weigh(1));
    const auto logprob = [&](int token) { return static_cast<float>(double{logits_[token]} - peak_ - log_total); };
    pick.logprob = logprob(pick.token);
    for (const Candidate& likely : likeliest(sampling.top_logprobs)) {
      pick.top.emplace_back(likely.token, logprob(likely.token));
    }
  }

 private:
  // Returns whether every logit is finite.
  bool find_peak() {
    Floats peaks = broadcast(logits_[0]), zeros = {};
    for (int i = 0; i < vocab_; i += kLanes) {
      const Floats logits = load_up_to(vocab_ - i, logits_ + i, logits_[0]);
      peaks = max(peaks, logits);
      zeros += logits - logits;
    }
    peak_ = max_of(peaks);
    return sum_of(zeros) == 0;
  }

  // Sets each token's weight to its probability over the likeliest token's, and returns their sum.
  double weigh(double temperature) {
    constexpr int kRunTokens = 256;  // A longer sum in float32 would drop the small weights.
    const float scale = std::max(kLog2E / temperature, 1e-30);
    double total = 0;
    for (int run = 0; run < vocab_; run += kRunTokens) {
      Floats totals = {};
      for (int i = run; i < std::min(vocab_, run + kRunTokens); i += kLanes) {
        const Floats weights = exp2((load_up_to(vocab_ - i, logits_ + i, -kInfinity) - peak_) * scale);
        store(weights_ + i, weights);
        totals += weights;
      }
      total += sum_of(totals);
    }
    return total;
  }

  int draw(const Sampling& sampling, int position) {
    double total = weigh(sampling.temperature);
    std::span<Candidate> kept;
    if (sampling.top_k > 0 && sampling.top_k < vocab_) {
      // min_p and top_k each keep a prefix of one order, so either may go first.
      kept = likeliest(sampling.top_k);
      while (weights_[kept.back().token] < sampling.min_p) kept = kept.first(kept.size() - 1);
      total = weight_of(kept);
    } else if (sampling.min_p > 0) {
      kept = at_least(sampling.min_p);
      total = weight_of(kept);
    } else {
      // Tokens below this weight can't make up the share that top_p cuts, even all together.
      kept = at_least((1 - sampling.top_p) * total / vocab_ / 2);
    }
    if (sampling.top_p < 1) kept = nucleus(kept, sampling.top_p * total);
    return race(kept, Noise(sampling, position));
  }

  std::span<Candidate> at_least(double weight) {
    size_t count = 0;
    for (int token = 0; token < vocab_; token++) {
      candidates_[count] = {logits_[token], token};
      count += weights_[token] >= weight;
    }
    return {candidates_, count};
  }

  // In order. Most tokens cost one comparison, with the least likely of those that are kept so far.
  std::span<Candidate> likeliest(int count) {
    const std::span heap(candidates_, std::min(count, vocab_));
    if (heap.empty()) return heap;
    int token = 0;
    for (Candidate& candidate : heap) candidate = {logits_[token], token}, token++;
    std::make_heap(heap.begin(), heap.end());
    for (; token < vocab_; token++) {
      if (logits_[token] <= heap.front().logit) continue;
      std::pop_heap(heap.begin(), heap.end());
      heap.back() = {logits_[token], token};
      std::push_heap(heap.begin(), heap.end());
    }
    std::sort_heap(heap.begin(), heap.end());
    return heap;
  }

  // In fixed point, where a sum doesn't depend on the order that the standard library left the candidates in.
  double weight_of(std::span<const Candidate> candidates) const {
    int64_t total = 0;
    for (const Candidate& candidate : candidates) total += static_cast<int64_t>(weights_[candidate.token] * 0x1p40f);
    return total * 0x1p-40;
  }

  // The fewest likeliest candidates that weigh `wanted` together, found by halving and not by sorting.
  std::span<Candidate> nucleus(std::span<Candidate> candidates, double wanted) const {
    auto low = candidates.begin(), high = candidates.end();  // The last one to keep lies in [low, high).
    while (high - low > 1) {
      const auto middle = low + (high - low) / 2;
      std::nth_element(low, middle, high);
      const double weight = weight_of({low, middle});
      if (weight >= wanted) {
        high = middle;
      } else {
        wanted -= weight;
        low = middle;
      }
    }
    return {candidates.begin(), high};
  }

  // Gumbel-max without the outer logarithm: the greatest weight over exponential noise wins.
  int race(std::span<const Candidate> candidates, Noise noise) const {
    double best = 0;
    int winner = vocab_;
    for (const auto [logit, token] : candidates) {
      const double uniform = noise.uniform(token);
      if (weights_[token] < best * uniform / 2) continue;  // The noise is at least `uniform`, so this one has lost.
      const double score = weights_[token] / -std::log1p(-uniform);
      if (score > best || (score == best && token < winner)) best = score, winner = token;
    }
    return winner;
  }

  const float* const logits_;
  const int vocab_;
  float* const weights_;
  Candidate* const candidates_;
  float peak_ = 0;
};

}  // namespace

void run(const Sample& op, Step& step, Pool& pool) {
  const int64_t floats = RowSampler::scratch_floats(op.logits.width);
  float* scratch = pool.scratch<float>(floats * pool.threads());
  pool.for_each(step.count(Rows::kSamples), [&](int row, int thread) {
    const Step::Token& last = step.tokens[step.sampled_rows[row]];
    RowSampler(op.logits[row], op.logits.width, scratch + thread * floats)
        .pick(*last.chunk->sampling, last.position + 1, step.picks[row]);
  });
}

}  // namespace greenroom::KERNEL_PATH
