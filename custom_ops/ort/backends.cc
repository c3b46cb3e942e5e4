#include "ort/backends.h"

#include "core/json.h"
#include "cpu/dispatch.h"

#ifdef ORT_EXT_WITH_CUDA
#include "cuda/backend.h"
#endif

namespace ort_ext::ort {

std::vector<Backend> backends() {
  return {
      {"CPUExecutionProvider", &cpu::chosen_instruction_set().kernels()},
#ifdef ORT_EXT_WITH_CUDA
      {"CUDAExecutionProvider", &cuda::kernels()},
#endif
  };
}

std::string describe_backends() {
  const auto name = [](const cpu::InstructionSet& set) { return json::quote(set.name); };
#ifdef ORT_EXT_WITH_CUDA
  const std::string cuda = cuda::describe();
#else
  const std::string cuda = R"({"built": false})";
#endif
  return concat(R"("instruction_set": )", name(cpu::chosen_instruction_set()),
                R"(, "instruction_sets": )", json::list(cpu::usable_instruction_sets(), name),
                R"(, "cuda": )", cuda);
}

}  // namespace ort_ext::ort
