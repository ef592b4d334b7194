// Finds the kernels that this processor can run.
#include "kernels/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace treadle {

#define TREADLE_DECLARE(isa)     \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
TREADLE_DECLARE(avx512)
TREADLE_DECLARE(avx512bw)
TREADLE_DECLARE(avxvnni)
TREADLE_DECLARE(avx2)
TREADLE_DECLARE(i8mm)
TREADLE_DECLARE(neon)
TREADLE_DECLARE(portable)

std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> usable;
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  if (HAS("avx2") && HAS("fma")) {  // every CPU with these has F16C too
    if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) {
      if (HAS("avx512vnni")) usable.push_back({"avx512", &avx512::kKernels});
      usable.push_back({"avx512bw", &avx512bw::kKernels});
    }
    unsigned eax = 0, unused = 0;  // not every compiler's builtin knows AVX-VNNI
    __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
    if (eax >> 4 & 1) usable.push_back({"avxvnni", &avxvnni::kKernels});
    usable.push_back({"avx2", &avx2::kKernels});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
    if (getauxval(AT_HWCAP2) & kI8mm) usable.push_back({"i8mm", &i8mm::kKernels});
    usable.push_back({"neon", &neon::kKernels});
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.push_back({"neon", &neon::kKernels});  // all Apple silicon has dot products
#endif
  usable.push_back({"portable", &portable::kKernels});
  return usable;
}

}  // namespace treadle
