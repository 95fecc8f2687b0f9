// The copies of the kernels that this build holds, one for each instruction set.
#pragma once

#include <string>
#include <vector>

#include "operations.h"
#include "pool.h"

namespace greenroom {

struct KernelPath {
  const char* name;
  void (*launch)(const Operation&, Step&, Pool&);
  int64_t (*spin_multiply_adds)();
};

std::vector<KernelPath> runnable_paths();  // The fastest comes first.

KernelPath find_path(const std::string& name);

const char* kernel_build();

}  // namespace greenroom
