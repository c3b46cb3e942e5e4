// Picks among the builds of the CPU kernels.
#pragma once

#include <string_view>
#include <vector>

#include "core/context.h"

namespace ort_ext::cpu {

struct InstructionSet {
  std::string_view name;
  const std::vector<Kernel>& (*kernels)();
};

// Those that were built and that this CPU runs, best first.
std::vector<InstructionSet> usable_instruction_sets();

// The one that the environment variable ORT_EXT_ISA names, or else the best.
InstructionSet chosen_instruction_set();

}  // namespace ort_ext::cpu
