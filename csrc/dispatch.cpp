#include "problem.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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

bool has_fast_pairs() {
#if defined(__x86_64__)
  // Intel's recent cores have the instruction too, but are reported to run it slower than two multiply-adds.
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP2) >> 14 & 1;  // HWCAP2_BF16, which older headers lack
#else
  return false;
#endif
}

}  // namespace fsconv
