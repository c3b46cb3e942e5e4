#include "cpu/dispatch.h"

#include <cstdlib>

namespace ort_ext::cpu {

// Each is defined by its own build of kernels.cc.
#define ORT_EXT_DECLARE_KERNELS(isa)    \
  namespace isa {                       \
  const std::vector<Kernel>& kernels(); \
  }
ORT_EXT_DECLARE_KERNELS(avx512)
ORT_EXT_DECLARE_KERNELS(avx2)
ORT_EXT_DECLARE_KERNELS(baseline)
ORT_EXT_DECLARE_KERNELS(neon)

std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef ORT_EXT_WITH_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    sets.push_back({"avx512", avx512::kernels});
  }
#endif
#ifdef ORT_EXT_WITH_AVX2
  // Every CPU with these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    sets.push_back({"avx2", avx2::kernels});
  }
#endif
#ifdef ORT_EXT_WITH_BASELINE
  sets.push_back({"baseline", baseline::kernels});
#endif
#ifdef ORT_EXT_WITH_NEON
  sets.push_back({"neon", neon::kernels});
#endif
  return sets;
}

InstructionSet chosen_instruction_set() {
  const std::vector<InstructionSet> sets = usable_instruction_sets();
  if (sets.empty())
    fail("this CPU has none of the instruction sets that the library was built for");
  const char* wanted = std::getenv("ORT_EXT_ISA");
  if (wanted == nullptr || *wanted == '\0') return sets.front();
  std::vector<std::string_view> names;
  for (const InstructionSet& set : sets) {
    if (set.name == wanted) return set;
    names.push_back(set.name);
  }
  fail("ORT_EXT_ISA is '", wanted, "', but on this machine must be ", one_of(names));
}

}  // namespace ort_ext::cpu
