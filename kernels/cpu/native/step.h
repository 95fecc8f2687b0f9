// What changes from one run of a program to the next.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace greenroom {

class Adapter;

// kernels/step.py says what these fields mean.
struct Edits {
  std::optional<std::string> allowed;
  std::vector<std::pair<int, double>> bias;
  std::vector<int> banned;
  std::vector<std::pair<int, int>> counts;
  double repetition_penalty, frequency_penalty, presence_penalty;
  int rivals;
};

struct Sampling {
  int64_t seed, choice;
  double temperature;
  int64_t top_k;
  double top_p, min_p;
  int top_logprobs;  // Negative if no logprobs are wanted.
  std::optional<Edits> edits;
};

struct Chunk {
  std::vector<int> tokens;
  int start;
  std::vector<int> horizons;
  std::vector<std::vector<int>> page_tables;  // One for each cache group.
  std::vector<Sampling> samplings;  // For its last rows. All of those but the first hold drafts.
  std::vector<int> targets;
  int target_top, regime;
  const Adapter* adapter;  // May be null.
};

struct Logprobs {
  float chosen;
  std::vector<std::pair<int, float>> top;
  int rank;
};

// What came of one row of logits.
struct Outcome {
  static constexpr int kNotFinite = -1, kAllRuledOut = -2;

  int token = 0;
  std::optional<Logprobs> of_token, of_target;
};

// An operation runs on a row for each token of the step, or only on the rows whose logits are wanted.
enum class Rows { kTokens, kSamples };

// The chunks, laid out as rows.
struct Step {
  struct Token {
    int id, position;
    const Chunk* chunk;

    size_t offset() const { return position - chunk->start; }
    int horizon() const { return chunk->horizons.empty() ? position : chunk->horizons[offset()]; }
    size_t rows_after() const { return chunk->tokens.size() - 1 - offset(); }
    bool is_sampled() const { return rows_after() < chunk->samplings.size(); }
    const Sampling& sampling() const { return chunk->samplings.rbegin()[rows_after()]; }
    bool has_target() const { return offset() < chunk->targets.size(); }
  };

  explicit Step(const std::vector<Chunk>& chunks);

  int count(Rows rows) const { return rows == Rows::kTokens ? tokens.size() : sampled_rows.size(); }

  // The adapter of each row from `first` on, or null if no row has one.
  const Adapter* const* adapters(Rows rows, int first = 0) const {
    const auto& all = rows == Rows::kTokens ? token_adapters : sample_adapters;
    return all.empty() ? nullptr : all.data() + first;
  }

  std::vector<Token> tokens;
  std::vector<int> sampled_rows;
  std::vector<const Adapter*> token_adapters, sample_adapters;
  std::vector<Outcome> outcomes;  // One for each sampled row.
};

}  // namespace greenroom
