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

inline Grid thread_for_each(int64_t items) { return {divide_up(items, kBlock)}; }

// For kernels that end in atomics, and so should loop over their items rather than be many.
inline Grid threads_sharing(int64_t items) {
  constexpr int64_t kMaxBlocks = 1024;
  return {std::min(divide_up(items, kBlock), kMaxBlocks)};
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

  // The provider's arena lends memory to any stream as soon as the kernel returns. So a run that
  // takes scratch ends by waiting for its own stream, on errors too; other runs never wait.
  template <class T>
  T* scratch(int64_t count) {
    holds_scratch_ = true;
    return context_.scratch<T>(count);
  }
  void finish();

  template <class T>
  T* zeroed_scratch(int64_t count = 1) {
    T* values = scratch<T>(count);
    check(cudaMemsetAsync(values, 0, count * sizeof(T), enqueue()));
    return values;
  }

  // The stream, for a call that adds work to it.
  cudaStream_t enqueue() {
    busy_ = true;
    return handle_;
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
    if (grid.blocks == 0) return;
    const cudaLaunchConfig_t config = configure(grid);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  template <class T>
  T* upload(std::span<const T> values) {
    T* copy = scratch<T>(values.size());
    check(cudaMemcpyAsync(copy, values.data(), values.size_bytes(), cudaMemcpyHostToDevice,
                          enqueue()));
    return copy;
  }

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
  void wait();

  Context& context_;
  cudaStream_t handle_;
  bool holds_scratch_ = false, busy_ = false;
};

}  // namespace ort_ext::cuda
