// The copies of the kernels that this build holds, one for each instruction set.
#pragma once

#include <string>
#include <vector>

#include "pool.h"
#include "step.h"

namespace greenroom {

// An operation is a struct of arguments. A file in kernels/ specializes `run` for it, and is compiled for each path.
namespace portable { template <class Operation> void run(const Operation&, Step&, Pool&); }
namespace avx2 { template <class Operation> void run(const Operation&, Step&, Pool&); }
namespace avx512 { template <class Operation> void run(const Operation&, Step&, Pool&); }
namespace neon { template <class Operation> void run(const Operation&, Step&, Pool&); }

std::vector<std::string> runnable_paths();  // The fastest comes first.

void require_runnable(const std::string& name);

const char* kernel_build();

template <class Operation>
using Kernel = void (*)(const Operation&, Step&, Pool&);

template <class Operation>
Kernel<Operation> find_kernel(const std::string& path) {
  require_runnable(path);
#ifdef __x86_64__
#ifndef WITHOUT_AVX512
  if (path == "avx512") return avx512::run<Operation>;
#endif
  if (path == "avx2") return avx2::run<Operation>;
#elif defined(__aarch64__)
  if (path == "neon") return neon::run<Operation>;
#endif
  return portable::run<Operation>;
}

}  // namespace greenroom
