#include "problem.h"

namespace fsconv {

namespace avx512 {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace sse2 {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}
namespace portable {
extern const Kernels kernels;
}

std::vector<const Kernels*> supported_kernels() {
#if defined(__x86_64__)
  std::vector<const Kernels*> found;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&avx512::kernels);
    }
    found.push_back(&avx2::kernels);
  }
  found.push_back(&sse2::kernels);
  return found;
#elif defined(__aarch64__)
  return {&neon::kernels};
#else
  return {&portable::kernels};
#endif
}

}  // namespace fsconv
