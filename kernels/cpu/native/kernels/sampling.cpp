// From a row of logits to a token. One thread does a whole row.
#include <atomic>
#include <cmath>
#include <span>

#include "functions.h"
#include "kernels.h"
#include "operations/guess.h"
#include "operations/ranks.h"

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
  Noise(const Sampling& sampling, int position, const float* token_ids)
      : key_(mix(mix(mix(0, sampling.seed), sampling.choice), position)), token_ids_(token_ids) {}

  // Strictly between 0 and 1.
  double uniform(int output) const {
    const int token = token_ids_ ? static_cast<int>(token_ids_[output]) : output;
    return (static_cast<int64_t>(mix(key_, token) >> 12) + 0.5) * 0x1p-52;
  }

 private:
  static uint64_t mix(uint64_t key, uint64_t counter) {
    uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t key_;
  const float* token_ids_;
};

// Which noise a row's pick draws.
struct Aim {
  int ahead;               // Of the row's own position.
  const float* token_ids;  // As a Guess's.
};

// Keeps an edited logit finite, so that only a token that is ruled out has -infinity, and no difference is NaN.
void edit(float& logit, double edited) {
  if (logit != -kInfinity) logit = std::clamp(edited, -1e38, 1e38);
}

void apply(const Edits& edits, float* logits, int vocab) {
  if (edits.allowed) {
    const int covered = std::min<int64_t>(vocab, 8 * edits.allowed->size());
    for (int token = 0; token < covered; token += 8) {
      const uint8_t bits = (*edits.allowed)[token / 8];
      if (bits == 0xff) continue;
      for (int i = 0; i < std::min(8, covered - token); i++) {
        logits[token + i] = bits >> i & 1 ? logits[token + i] : -kInfinity;
      }
    }
    std::fill(logits + covered, logits + vocab, -kInfinity);
  }
  for (const auto& [token, bias] : edits.bias) edit(logits[token], logits[token] + bias);
  for (const int token : edits.banned) logits[token] = -kInfinity;
  for (const auto& [token, count] : edits.counts) {
    float& logit = logits[token];
    edit(logit, logit > 0 ? logit / edits.repetition_penalty : logit * edits.repetition_penalty);
    if (count > 0) edit(logit, logit - edits.frequency_penalty * count - edits.presence_penalty);
  }
}

// One row of logits, and the distribution that it stands for.
class Distribution {
 public:
  static int64_t scratch_floats(int vocab) { return 3 * round_up(vocab, kLanes); }

  Distribution(const float* logits, int vocab, float* scratch)
      : logits_(logits),
        vocab_(vocab),
        weights_(scratch),
        candidates_(reinterpret_cast<Candidate*>(scratch + round_up(vocab, kLanes))) {
    Floats peaks = broadcast(logits_[0]), zeros = {};
    for (int i = 0; i < vocab_; i += kLanes) {
      const Floats logits = load_up_to(vocab_ - i, logits_ + i, logits_[0]);
      peaks = max(peaks, logits);
      zeros += logits - logits;
    }
    peak_ = max_of(peaks);
    finite_ = sum_of(zeros) == 0;
  }

  bool finite() const { return finite_; }

  // Whether these tokens are together likelier than any one of the others. If all these are ruled out, it compares NaN.
  bool outweighs(const Distribution& others) { return double{peak_} - others.peak_ + std::log(weigh(1)) > 0; }

  int pick(const Sampling& sampling, Noise noise) {
    if (peak_ == -kInfinity) return Outcome::kAllRuledOut;
    const bool greedy = sampling.temperature < kGreedyBelowTemperature;
    return greedy ? std::find(logits_, logits_ + vocab_, peak_) - logits_ : draw(sampling, noise);
  }

  Logprobs logprobs(int chosen, int top) {
    const double log_total = std::log(weigh(1));
    const auto logprob = [&](int token) { return static_cast<float>(double{logits_[token]} - peak_ - log_total); };
    Logprobs logprobs{logprob(chosen), {}, 1};
    for (const Candidate& likely : likeliest(top)) logprobs.top.emplace_back(likely.token, logprob(likely.token));
    for (int token = 0; token < vocab_; token++) logprobs.rank += logits_[token] > logits_[chosen];
    return logprobs;
  }

 private:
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

  int draw(const Sampling& sampling, Noise noise) {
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
    return race(kept, noise);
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
  float peak_;
  bool finite_;
};

// `scratch` has room for a Distribution's, and then for a row of edited logits.
Outcome decide(const Step::Token& token, Aim aim, const float* logits, int vocab, float* scratch) {
  Distribution model(logits, vocab, scratch);
  if (!model.finite()) return {Outcome::kNotFinite, {}, {}};
  const Chunk& chunk = *token.chunk;
  Outcome outcome;
  if (token.has_target()) outcome.of_target = model.logprobs(chunk.targets[token.offset()], chunk.target_top);
  if (!token.is_sampled()) return outcome;

  const Sampling& sampling = token.sampling();
  const Noise noise(sampling, token.position + aim.ahead, aim.token_ids);
  if (sampling.edits) {
    float* edited = scratch + Distribution::scratch_floats(vocab);
    std::copy_n(logits, vocab, edited);
    apply(*sampling.edits, edited, vocab);
    const int rivals = sampling.edits->rivals;
    if (rivals && Distribution(edited + rivals, vocab - rivals, scratch).outweighs({edited, rivals, scratch})) {
      std::fill_n(edited, rivals, -kInfinity);
    }
    outcome.token = Distribution(edited, vocab, scratch).pick(sampling, noise);
  } else {
    outcome.token = model.pick(sampling, noise);
  }
  if (outcome.token >= 0 && sampling.top_logprobs >= 0) {
    outcome.of_token = model.logprobs(outcome.token, sampling.top_logprobs);
  }
  return outcome;
}

int rows_from(int first, const Step& step) {
  return std::clamp(step.count(Rows::kSamples) - first, 0, Sample::kSliceRows);
}

void compute_logits(const ComputeLogits& op, Step& step, Pool& pool) {
  const int rows = rows_from(op.first, step);
  if (rows == 0) return;
  const Activations x{op.x[op.first], op.x.stride, op.x.width};
  const Product product{rows, x, op.head, op.bias, false, op.logits, {step.adapters(Rows::kSamples, op.first)}};
  multiply({&product, 1}, pool);
}

void pick_tokens(const PickTokens& op, Step& step, Pool& pool) {
  const int rows = rows_from(op.first, step), vocab = op.logits.width;
  if (rows == 0) return;
  const Aim aim{op.guesses ? 2 : 1, op.token_ids};
  const int64_t floats = Distribution::scratch_floats(vocab) + round_up(vocab, kLanes);
  // Rows that are known to follow a wrong draft. Nobody reads their outcomes, so it doesn't matter who learns it when.
  std::atomic<bool> dropped[Sample::kSliceRows] = {};
  float* scratch = pool.scratch<float>(floats * pool.threads());
  pool.for_each(rows, [&](int row, int thread) {
    if (dropped[row]) return;
    if (op.softcap > 0) cap(op.logits[row], vocab, op.softcap);
    const int sample = op.first + row;
    const Step::Token& token = step.tokens[step.sampled_rows[sample]];
    step.outcomes[sample] = decide(token, aim, op.logits[row], vocab, scratch + thread * floats);
    const int drafts = token.is_sampled() ? token.rows_after() : 0;
    if (drafts && step.outcomes[sample].token != token.chunk->tokens[token.offset() + 1]) {
      std::fill(dropped + row + 1, dropped + std::min(rows, row + 1 + drafts), true);
    }
  });
}

}  // namespace

template <>
void run(const Sample& op, Step& step, Pool& pool) {
  for (int first = 0; first < step.count(Rows::kSamples); first += Sample::kSliceRows) {
    compute_logits({first, op.x, op.head, op.bias, op.logits}, step, pool);
    pick_tokens({first, op.logits, op.softcap}, step, pool);
  }
}

template <>
void run(const Guess& op, Step& step, Pool& pool) {
  for (int first = 0; first < step.count(Rows::kSamples); first += Sample::kSliceRows) {
    compute_logits({first, op.x, op.head, nullptr, op.logits}, step, pool);
    pick_tokens({first, op.logits, 0, true, op.token_ids}, step, pool);
  }
}

template <>
void run(const ComputeLogits& op, Step& step, Pool& pool) {
  compute_logits(op, step, pool);
}

template <>
void run(const PickTokens& op, Step& step, Pool& pool) {
  pick_tokens(op, step, pool);
}

}  // namespace greenroom::KERNEL_PATH
