#include "cuda/stream.h"

#include <cstring>
#include <map>
#include <mutex>

namespace ort_ext::cuda {
namespace {

// It keeps what is freed, as the provider's arena does. The default pool gives that back at each
// wait.
cudaMemPool_t pool_of(int device) {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, cudaMemPool_t>;
  const std::lock_guard lock(mutex);
  if (!pools.contains(device)) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice, properties.location.id = device;
    cudaMemPool_t pool;
    uint64_t kept = UINT64_MAX;
    check(cudaMemPoolCreate(&pool, &properties));
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept));
    pools[device] = pool;
  }
  return pools[device];
}

struct Parcel {
  static constexpr int kWords = 1000;
  uint32_t words[kWords];
};

__global__ void unpack(const __grid_constant__ Parcel parcel, int count, uint32_t* to) {
  for (int i = threadIdx.x; i < count; i += kBlock) to[i] = parcel.words[i];
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, or CUB would report it again in a later run.
  fail("CUDA failed: ", cudaGetErrorString(status));
}

Stream::Stream(Context& context) : handle_(static_cast<cudaStream_t>(context.stream())) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(handle_, &capture));
  check(cudaGetDevice(&device_));
  // A stream may not be asked for its device during capture, which runs on the right one.
  if ((is_captured_ = capture != cudaStreamCaptureStatusNone)) return;
  const int current = device_;
  check(cudaStreamGetDevice(handle_, &device_));
  if (device_ != current) check(cudaSetDevice(device_));
}

Stream::~Stream() {
  for (void* block : scratch_) cudaFreeAsync(block, handle_);
}

void* Stream::allocate(size_t bytes) {
  scratch_.reserve(scratch_.size() + 1);
  void* block;
  check(cudaMallocFromPoolAsync(&block, std::max<size_t>(bytes, 1), pool_of(device_), handle_));
  return scratch_.emplace_back(block);
}

const void* Stream::upload(std::span<const std::byte> bytes) {
  constexpr int64_t kWord = sizeof(uint32_t);
  auto* copy = scratch<uint32_t>(divide_up(std::ssize(bytes), kWord));
  for (size_t at = 0; at < bytes.size(); at += sizeof(Parcel)) {
    Parcel parcel = {};
    const auto size = static_cast<int64_t>(std::min(sizeof(Parcel), bytes.size() - at));
    std::memcpy(&parcel, bytes.data() + at, size);
    launch(unpack, {1}, parcel, static_cast<int>(divide_up(size, kWord)), copy + at / kWord);
  }
  return copy;
}

void Stream::download(void* host, const void* device, size_t bytes) {
  if (bytes == 0) return;
  if (is_captured_)
    fail("the size of its output depends on the data, so it cannot be part of a CUDA graph");
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, handle_));
  check(cudaStreamSynchronize(handle_));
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
  config.stream = handle_;
  return config;
}

}  // namespace ort_ext::cuda
