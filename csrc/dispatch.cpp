// Asks the CPU what it can run.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fsconv {

namespace avx512 {
extern const InstructionSet instruction_set;
}
namespace avx2 {
extern const InstructionSet instruction_set;
}
namespace sse2 {
extern const InstructionSet instruction_set;
}
namespace neon {
extern const InstructionSet instruction_set;
}
namespace portable {
extern const InstructionSet instruction_set;
}

#if defined(__x86_64__)

namespace {

bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// GCC 9's __builtin_cpu_supports does not know this feature. It is bit 5 of EAX in CPUID leaf 7, subleaf 1.
bool has_avx512_bf16() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx512() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & (1u << 5));
}

}  // namespace

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> found;
  if (has_avx512()) found.push_back(&avx512::instruction_set);
  if (has_avx2()) found.push_back(&avx2::instruction_set);
  found.push_back(&sse2::instruction_set);
  return found;
}

bool cpu_has_fast_bf16_dot() {
  // Intel's recent cores have the instruction too, but are reported to run it slower than two multiply-adds.
  // CPUID is asked only once, since it takes microseconds in a virtual machine.
  static const bool answer = __builtin_cpu_is("amd") && has_avx512_bf16();
  return answer;
}

#elif defined(__aarch64__)

std::vector<const InstructionSet*> supported_instruction_sets() { return {&neon::instruction_set}; }

bool cpu_has_fast_bf16_dot() {
#ifdef __linux__
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  return getauxval(AT_HWCAP2) & kBf16;
#else
  return false;
#endif
}

#else

std::vector<const InstructionSet*> supported_instruction_sets() { return {&portable::instruction_set}; }

bool cpu_has_fast_bf16_dot() { return false; }

#endif

}  // namespace fsconv
