// One run's work on the provider's stream. Every call is checked.
#pragma once

#include <cuda_runtime.h>

#include "core/context.h"

namespace ort_ext::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;

void check(cudaError_t status);

struct Grid {
  int64_t blocks;
  int threads = kBlock;
};

// Enough to fill a large device, for a kernel whose blocks loop over their work.
inline constexpr int64_t kLoopingBlocks = 1024;

inline Grid thread_for_each(int64_t items) { return {divide_up(items, kBlock)}; }
inline Grid threads_sharing(int64_t items) {
  return {std::min(divide_up(items, kBlock), kLoopingBlocks)};
}

// A copy of an array of indices. It serves as that array for as long as it lives.
struct HostIndices {
  std::vector<int64_t> words;
  DType type;

  operator IndexArray() const { return {words.data(), type}; }
};

class Stream {
 public:
  // Makes the stream's device current and leaves it so, as the provider does on a run's own thread.
  explicit Stream(Context& context);
  Stream(const Stream&) = delete;
  ~Stream();

  // While the provider records a CUDA graph, nothing may wait.
  bool is_captured() const { return is_captured_; }

  // It is freed in the stream's order. The provider's arena would lend it to another stream as soon
  // as the node returns, and so the node would have to wait for its work.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(static_cast<size_t>(count) * sizeof(T)));
  }

  template <class T>
  T* zeroed_scratch(int64_t count = 1) {
    T* values = scratch<T>(count);
    check(cudaMemsetAsync(values, 0, count * sizeof(T), handle_));
    return values;
  }

  cudaStream_t handle() const { return handle_; }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
    if (grid.blocks == 0) return;
    const cudaLaunchConfig_t config = configure(grid);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // A copy in scratch. It travels as kernels' arguments, which a CUDA graph keeps.
  const void* upload(std::span<const std::byte> bytes);

  // These wait for the stream.
  HostIndices on_host(IndexArray array, int64_t count);
  void download(void* host, const void* device, size_t bytes);
  template <class T>
  T read(const T* device) {
    T value;
    download(&value, device, sizeof(T));
    return value;
  }

 private:
  cudaLaunchConfig_t configure(Grid grid);
  void* allocate(size_t bytes);

  cudaStream_t handle_;
  int device_ = 0;
  bool is_captured_;
  std::vector<void*> scratch_;
};

}  // namespace ort_ext::cuda
