// Work that does nothing but press on one of the machine's limits. Each method returns how much of it was done.
#pragma once

#include "paths.h"

namespace greenroom {

class Probe {
 public:
  Probe(const std::string& path, int threads);

  double read_memory();   // In bytes.
  double multiply_add();  // In floating-point operations.

 private:
  KernelPath path_;
  uint64_t progress_ = 0;
  Pool pool_;
  Mapping memory_;
};

}  // namespace greenroom
