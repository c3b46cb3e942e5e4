#include "ort/backends.h"

#include "core/json.h"
#include "cpu/dispatch.h"

#ifdef ORT_EXT_WITH_CUDA
#include <dlfcn.h>

#include "cuda/backend.h"
#include "ort/api.h"
#endif

namespace ort_ext::ort {

#ifdef ORT_EXT_WITH_CUDA
constexpr char kCudaProvider[] = "CUDAExecutionProvider";

// Starting the driver is slow and does not survive a fork, so a runtime without CUDA is spared it.
// A provider that is a plugin is not listed, but has loaded the driver by now.
static bool may_offer_cuda() {
  static const bool is_listed = [] {
    char** names = nullptr;
    int count = 0;
    if (!succeeds(api().GetAvailableProviders(&names, &count))) return true;
    const bool found = std::count(names, names + count, std::string_view(kCudaProvider)) > 0;
    succeeds(api().ReleaseAvailableProviders(names, count));
    return found;
  }();
  return is_listed || dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}
#endif

std::vector<Backend> backends() {
  return {
      {"CPUExecutionProvider", &cpu::chosen_instruction_set().kernels()},
#ifdef ORT_EXT_WITH_CUDA
      {kCudaProvider, &cuda::kernels(), [] { return may_offer_cuda() && cuda::can_run(); }},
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
