// Registers the library named by LIBRARY, but runs its tasks on plain threads.
// ThreadSanitizer cannot see how the runtime's own pool starts and joins tasks, and would take
// every task for a race with its caller.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>

#include <thread>

namespace {

// Neighbouring tasks get different threads, and nothing orders one thread after another.
OrtStatus* parallel_for(const OrtKernelContext*, void (*task)(void*, size_t), size_t count, size_t,
                        void* state) noexcept {
  constexpr size_t kThreads = 3;
  std::jthread threads[kThreads];
  for (size_t first = 0; first < kThreads; ++first) {
    threads[first] = std::jthread([=] {
      for (size_t index = first; index < count; index += kThreads) task(state, index);
    });
  }
  return nullptr;
}

}  // namespace

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* runtime) {
  static const OrtApi api = [runtime] {
    OrtApi changed = *runtime->GetApi(ORT_API_VERSION);
    changed.KernelContext_ParallelFor = parallel_for;
    return changed;
  }();
  static const OrtApiBase base = {[](uint32_t) noexcept { return &api; },
                                  runtime->GetVersionString};
  static void* const entry = dlsym(dlopen(LIBRARY, RTLD_NOW), "RegisterCustomOps");
  return reinterpret_cast<decltype(&RegisterCustomOps)>(entry)(options, &base);
}
