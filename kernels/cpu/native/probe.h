// Work that does nothing but press on one of the machine's limits. Each method returns how much of it was done.
#pragma once

#include "paths.h"

namespace greenroom {

// Keeps one thread multiplying, and adds how many floating-point operations it did.
struct Spin {
  std::atomic<int64_t>* flops;
};

class Probe {
 public:
  Probe(const std::string& path, int threads);

  double read_memory();   // In bytes.
  double multiply_add();  // In floating-point operations.

 private:
  Kernel<Spin> spin_;
  uint64_t progress_ = 0;
  Pool pool_;
  Mapping memory_;
};

}  // namespace greenroom
