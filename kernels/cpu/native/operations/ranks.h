// Parts of operations, which kernels/cpu/ranks.py runs with an exchange between them.
#pragma once

#include "operations/experts.h"

namespace greenroom {

// The table starts at `first_token`. Other tokens' rows are left as they are.
struct EmbedOwn {
  Matrix table;
  int first_token;
  float scale;
  Activations out;
};

// This and the next are the halves of a Sample, for at most kSliceRows sampled rows from `first` on.
struct ComputeLogits {
  int first;
  Activations x;
  Matrix head;
  const float* bias;
  Activations logits;
};

struct PickTokens {
  int first;
  Activations logits;
  float softcap;
  bool guesses = false;
  const float* token_ids = nullptr;  // As a Guess's.
};

// One of a MixExperts' projections, with a row of `out` for each choice. A choice of the expert -1 is skipped.
struct ProjectChoices {
  Rows rows;
  const int32_t* pooled_rows;  // How many rows there are, if they are those of all the replicas. They have no adapters.
  Activations x;               // A row for each row if it gates, and otherwise for each choice.
  Choices choices;
  Projections projections;
  bool gates;
  Gating gating;
  bool weighs;
  Activations wave, out;
};

}  // namespace greenroom
