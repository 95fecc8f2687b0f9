// The arguments of the operations in kernels/operations/recurrent.py. Their launchers have checked the shapes.
#pragma once

#include "layout.h"

namespace greenroom {

// One layer's part of every slot of recurrent state.
struct StateSlots {
  float* data;
  int64_t stride, elements;
  int group;

  float* operator[](int64_t slot) const { return data + slot * stride; }
};

struct Convolve {
  static constexpr int kMaxTaps = 16;

  Activations x;
  const float *weight, *bias;
  StateSlots state;
  Activations out;
};

struct SelectiveScan {
  Activations x, steps, keys, queries;
  const float *log_rates, *skip;
  StateSlots state;
  Activations out;
};

// What Mamba-2's scan and the delta rule have in common. `steps` has a column for each head.
struct HeadScan {
  Activations values, steps, keys, queries;
  const float *log_rates, *step_bias;
  int groups;
  StateSlots state;
  Activations out;
};

struct GroupedScan {
  HeadScan scan;
  const float* skip;
  float min_step, max_step;
};

struct DeltaRule {
  HeadScan scan;
  Activations strengths;
};

}  // namespace greenroom
