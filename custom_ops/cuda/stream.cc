#include "cuda/stream.h"

namespace ort_ext::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, or CUB would report it again in a later run.
  fail("CUDA failed: ", cudaGetErrorString(status));
}

Stream::Stream(Context& context)
    : context_(context), handle_(static_cast<cudaStream_t>(context.stream())) {
  // A stream may not be asked for its device during graph capture, which runs on the right one.
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(handle_, &capture));
  if (capture != cudaStreamCaptureStatusNone) return;
  int current = 0, device = 0;
  check(cudaGetDevice(&current));
  check(cudaStreamGetDevice(handle_, &device));
  if (device != current) check(cudaSetDevice(device));
}

Stream::~Stream() {
  if (holds_scratch_ && busy_) cudaStreamSynchronize(handle_);  // An error is already on its way.
}

void Stream::finish() {
  if (holds_scratch_ && busy_) wait();
}

void Stream::download(void* host, const void* device, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, enqueue()));
  wait();
}

HostIndices Stream::on_host(IndexArray array, int64_t count) {
  HostIndices copy = {std::vector<int64_t>(array ? count : 0), array.type};
  if (array) download(copy.words.data(), array.data, count * size_of(array.type));
  return copy;
}

cudaLaunchConfig_t Stream::configure(Grid grid) {
  if (grid.blocks > INT32_MAX) {
    fail("the inputs need ", grid.blocks, " blocks of threads, but CUDA allows ", INT32_MAX);
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.stream = enqueue();
  return config;
}

void Stream::wait() {
  busy_ = false;
  check(cudaStreamSynchronize(handle_));
}

}  // namespace ort_ext::cuda
