// An adapter as the kernels read it. kernels/operations/adapters.py says what it means.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "layout.h"
#include "mapping.h"

namespace greenroom {

struct Patch {
  const void* matrix;
  int first_output, outputs, rank, inputs;
  float scale;
  const void *down, *up;
};

// Each factor is laid out as a matrix is, but padded only to a whole panel.
class Adapter {
 public:
  // The patches are in order of matrix and output. Their factors are row-major float32, and are copied.
  Adapter(Precision precision, std::vector<Patch> patches);

  Precision precision() const { return precision_; }
  size_t size_bytes() const { return size_bytes_; }

  // Those that start within these outputs of a matrix.
  std::span<const Patch> patches_of(const void* matrix, int first_output, int outputs) const;

 private:
  Precision precision_;
  std::vector<Patch> patches_;
  size_t size_bytes_ = 0;
  std::unique_ptr<Mapping> memory_;
};

}  // namespace greenroom
