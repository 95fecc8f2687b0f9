// The arguments of each operation. kernels/operations.py says what they compute, and the launchers in
// kernels/cpu/program.py have checked their shapes.
#pragma once

#include <variant>

#include "layout.h"
#include "step.h"

namespace greenroom {

struct Embed {
  Matrix table;
  Activations out;
};

struct Matmul {
  Rows rows;
  Activations x;
  Matrix weight;
  const float* bias;  // May be null.
  bool accumulate;
  Activations out;
};

struct RmsNorm {
  Rows rows;
  Activations x;
  const float* weight;
  float epsilon;
  Activations out;
};

struct SiluGate {
  Rows rows;
  Activations gate, up, out;
};

struct RopeAngles {
  const float* frequencies;
  Activations out;
};

struct RopeAndStore {
  Activations queries, keys, values, angles;
  KVPages cache;
};

struct Attend {
  Activations queries;
  KVPages cache;
  float scale;
  Activations out;
};

struct KeepSampled {
  Activations x, out;
};

struct Sample {
  static constexpr int kSliceRows = 64;  // Enough to pay for reading the head, which each slice does again.

  Activations x;
  Matrix head;
  Activations logits;  // Room for kSliceRows rows.
};

using Operation =
    std::variant<Embed, Matmul, RmsNorm, SiluGate, RopeAngles, RopeAndStore, Attend, KeepSampled, Sample>;

}  // namespace greenroom
