// The arguments of the operations in kernels/operations/experts.py.
#pragma once

#include "operations/core.h"

namespace greenroom {

struct Routing {
  static constexpr int kMaxExperts = 1024;

  int top;
  bool sigmoid, normalize;
  float scale;
  int groups, top_groups, group_best;
};

// Both arrays are [row, top].
struct Choices {
  int32_t* experts;
  float* weights;
  int top, among;
};

struct Route {
  Rows rows;
  Activations logits;
  Routing routing;
  const float *correction, *scales;  // Either may be null.
  Choices out;
};

struct Projections {
  Matrix first;
  int64_t stride_bytes;
  const float* bias;  // May be null.
};

struct Gating {
  Activation kind;
  float alpha, limit;  // A limit above 0 asks for the clamped SwiGLU instead.
};

struct MixExperts {
  // Each of a row's experts is a visit, and visits are computed in waves. This many let an expert's weights be read
  // once for as many rows as pay for reading them, and keep the buffers small whatever the size of the step.
  static constexpr int kWaveVisits = 384;

  Rows rows;
  Activations x;
  Choices choices;
  Projections gate_and_up, down;
  Gating gating;
  bool weighs_input, accumulate;
  Activations inner, results;  // What the two projections give, in a row for each visit of a wave.
  Activations out;
};

}  // namespace greenroom
