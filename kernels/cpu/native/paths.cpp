#include "paths.h"

#include <sys/auxv.h>

#include <stdexcept>

namespace greenroom {

namespace portable { KernelPath describe(); }
namespace avx2 { KernelPath describe(); }
namespace neon { KernelPath describe(); }
namespace avx512 { KernelPath describe(); }

std::vector<KernelPath> runnable_paths() {
  std::vector<KernelPath> paths;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef EMULATE_AVX512
  const bool has_avx512 = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
#endif
  if (has_avx512) paths.push_back(avx512::describe());
  if (has_avx2) paths.push_back(avx2::describe());
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) paths.push_back(neon::describe());
#endif
  paths.push_back(portable::describe());
  return paths;
}

KernelPath find_path(const std::string& name) {
  for (const KernelPath& path : runnable_paths()) {
    if (path.name == name) return path;
  }
  throw std::invalid_argument("this machine can't run the kernel path " + name);
}

const char* kernel_build() { return KERNEL_BUILD; }

}  // namespace greenroom
