#include "paths.h"

namespace greenroom {

namespace portable { Launch launch; }
namespace avx2 { Launch launch; }
namespace avx512 { Launch launch; }

std::vector<KernelPath> runnable_paths() {
  std::vector<KernelPath> paths;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef EMULATE_AVX512
  const bool has_avx512 = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bf16");
#endif
  if (has_avx512) paths.push_back({"avx512", avx512::launch});
  if (has_avx2) paths.push_back({"avx2", avx2::launch});
#endif
  paths.push_back({"portable", portable::launch});
  return paths;
}

const char* kernel_build() { return KERNEL_BUILD; }

}  // namespace greenroom
