// What changes from one run of a program to the next.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace greenroom {

struct Sampling {
  int64_t seed, choice;
  double temperature;
  int64_t top_k;
  double top_p, min_p;
  int top_logprobs;  // Negative if no logprobs are wanted.
};

struct Chunk {
  std::vector<int> tokens;
  int start;
  std::vector<std::vector<int>> page_tables;  // One for each cache group.
  std::optional<Sampling> sampling;
};

struct Pick {
  int token = -1;  // Stays so if the logits are not finite.
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
};

// An operation runs on a row for each token of the step, or on a row for each chunk that is sampled.
enum class Rows { kTokens, kSamples };

// The chunks, laid out as rows.
struct Step {
  static constexpr int kMaxRunRows = 8;

  struct Token {
    int id, position;
    const Chunk* chunk;
  };

  // Neighbouring rows of one chunk, which can share their reads of the cache.
  struct Run {
    int first_row, rows;
  };

  explicit Step(const std::vector<Chunk>& chunks);

  int count(Rows rows) const { return rows == Rows::kTokens ? tokens.size() : sampled_rows.size(); }

  std::vector<Token> tokens;
  std::vector<Run> runs;
  std::vector<int> sampled_rows;
  std::vector<Pick> picks;  // One for each sampled row.
};

}  // namespace greenroom
