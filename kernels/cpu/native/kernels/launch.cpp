// A path's one entry point.
#include "kernels.h"

namespace greenroom::KERNEL_PATH {

void launch(const Operation& operation, Step& step, Pool& pool) {
  std::visit([&](const auto& arguments) { run(arguments, step, pool); }, operation);
}

}  // namespace greenroom::KERNEL_PATH
