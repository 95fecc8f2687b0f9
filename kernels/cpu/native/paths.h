// The copies of the kernels that this build holds, one for each instruction set.
#pragma once

#include <string>
#include <vector>

#include "operations.h"
#include "pool.h"

namespace greenroom {

using Launch = void(const Operation&, Step&, Pool&);

struct KernelPath {
  std::string name;
  Launch* launch;
};

std::vector<KernelPath> runnable_paths();  // The fastest comes first.

const char* kernel_build();

}  // namespace greenroom
