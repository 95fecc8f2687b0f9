#include "paths.h"

#include <sys/auxv.h>

#include <stdexcept>

namespace greenroom {

std::vector<std::string> runnable_paths() {
  std::vector<std::string> paths;
#ifdef __x86_64__
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
#if defined(WITHOUT_AVX512)
  const bool has_avx512 = false;
#elif defined(EMULATE_AVX512)
  const bool has_avx512 = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") &&
                          __builtin_cpu_supports("avx512vbmi");
#endif
  if (has_avx512) paths.push_back("avx512");
  if (has_avx2) paths.push_back("avx2");
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) paths.push_back("neon");
#endif
  paths.push_back("portable");
  return paths;
}

void require_runnable(const std::string& name) {
  for (const std::string& path : runnable_paths()) {
    if (path == name) return;
  }
  throw std::invalid_argument("this machine can't run the kernel path " + name);
}

const char* kernel_build() { return KERNEL_BUILD; }

}  // namespace greenroom
