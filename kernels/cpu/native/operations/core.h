// The arguments of the operations that every model has. kernels/operations/ says what they compute, and the launchers
// in kernels/cpu/program.py have checked their shapes. What is optional is null or zero when it is left out.
#pragma once

#include "layout.h"
#include "pages.h"
#include "step.h"

namespace greenroom {

enum class Activation { kSilu, kGeluTanh, kGelu, kRelu, kRelu2, kSigmoid, kLast = kSigmoid };

struct Embed {
  Matrix table;
  bool by_position;
  float scale;
  Activations out;
};

struct Matmul {
  Rows rows;
  Activations x;
  Matrix weight;
  const float* bias;
  bool accumulate;
  Activations out;
};

struct Norm {
  Rows rows;
  Activations x;
  int span;
  bool centered;
  float epsilon;
  const float *weight, *bias;
  int weight_size;  // A span's or a row's.
  bool accumulate;
  Activations out;
};

struct Activate {
  Rows rows;
  Activations x;
  Activation kind;
  Activations times, out;
};

struct Combine {
  Rows rows;
  Activations x, y;  // `y` may have one column, and a stride of 0.
  bool multiply;
  Activations out;
};

struct PositionScales {
  int period;
  double factor;
  Activations out;
};

struct RopeAngles {
  const float* frequencies;
  int regimes;
  float scale;
  Activations out;
};

struct Rope {
  Activations x, angles;
  int head_dim;
};

struct RopeAndStore {
  Activations queries, keys, values, angles;
  KVPages cache;
};

struct Attend {
  Activations queries;
  KVPages cache;
  float scale, softcap;
  const float* sinks;
  Activations out;
};

struct KeepSampled {
  Activations x, out;
};

struct Sample {
  static constexpr int kSliceRows = 64;  // Enough to pay for reading the head, which each slice does again.

  Activations x;
  Matrix head;
  const float* bias;
  float softcap;
  Activations logits;  // Room for kSliceRows rows.
};

}  // namespace greenroom
