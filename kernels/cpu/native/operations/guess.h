// Sampling for a drafting head, whose picks must draw the noise that the model's will.
#pragma once

#include "operations/core.h"

namespace greenroom {

struct Guess {
  Activations x;
  Matrix head;
  const float* token_ids;  // The model's for each of the head's outputs, or null if they are the same.
  Activations logits;      // As a Sample's.
};

}  // namespace greenroom
