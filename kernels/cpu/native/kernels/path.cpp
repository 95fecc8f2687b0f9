// What the rest of the module sees of a path.
#include "kernels.h"
#include "paths.h"

namespace greenroom::KERNEL_PATH {
namespace {

void launch(const Operation& operation, Step& step, Pool& pool) {
  std::visit([&](const auto& arguments) { run(arguments, step, pool); }, operation);
}

}  // namespace

KernelPath describe() { return {kPathName, launch, spin_multiply_adds}; }

}  // namespace greenroom::KERNEL_PATH
