// The calls of the CUDA runtime library that the kernels and the staging make.
//
// Under AddressSanitizer, device memory is poisoned except while a stream runs, so the host cannot
// touch it unnoticed. cudaFree does not wait for streams, just as the provider's arena does not.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

struct CUstream_st {
  std::vector<std::function<void()>> pending;
};

namespace {

// Other than the device that is current at first, so that a launch shows whether it was switched.
constexpr int kStreamDevice = 1;
constexpr size_t kMemoryBytes = size_t{16} << 30;

thread_local int current_device = 0;
std::recursive_mutex device_mutex;
std::atomic<int64_t> launches, waits;
std::atomic<bool> is_capturing;
std::map<const char*, size_t> allocations;

bool is_on_device(const void* address) {
  const std::lock_guard lock(device_mutex);
  const auto* byte = static_cast<const char*>(address);
  auto after = allocations.upper_bound(byte);
  if (after == allocations.begin()) return false;
  const auto& [start, size] = *--after;
  return byte < start + size;
}

void add_work(cudaStream_t stream, std::function<void()> work) {
  if (!stream) emulation::fault("work was put on the default stream");
  if (current_device != kStreamDevice) emulation::fault("the stream's device is not current");
  stream->pending.push_back(std::move(work));
}

}  // namespace

void emulation::enqueue(cudaStream_t stream, std::function<void()> work) {
  ++launches;
  add_work(stream, std::move(work));
}

// Gives the launches and the waits since the last call. A sort or a scan counts as one launch.
extern "C" [[gnu::visibility("default")]] void OrtExtTakeCounts(int64_t* counts) {
  counts[0] = launches.exchange(0), counts[1] = waits.exchange(0);
}

// Streams then say that a CUDA graph is being recorded, and a wait is a fault.
extern "C" [[gnu::visibility("default")]] void OrtExtSetCapturing(bool is_on) {
  is_capturing = is_on;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_capturing) emulation::fault("a stream was waited for during capture");
  ++waits;
  return cudaStreamQuery(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const std::lock_guard lock(device_mutex);
  for (const auto& [start, size] : allocations) ASAN_UNPOISON_MEMORY_REGION(start, size);
  for (const auto& work : std::exchange(stream->pending, {})) work();
  for (const auto& [start, size] : allocations) ASAN_POISON_MEMORY_REGION(start, size);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  if (is_capturing) current_device = kStreamDevice;
  *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t, int* device) {
  *device = kStreamDevice;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (bytes > kMemoryBytes || posix_memalign(address, 256, bytes) != 0) {
    return cudaErrorMemoryAllocation;
  }
  std::memset(*address, 0x7b, bytes);  // Huge as an index and as any float.
  const std::lock_guard lock(device_mutex);
  allocations[static_cast<char*>(*address)] = bytes;
  ASAN_POISON_MEMORY_REGION(*address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const std::lock_guard lock(device_mutex);
  allocations.erase(static_cast<char*>(address));
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t*, const cudaMemPoolProps* properties) {
  return properties->location.id == kStreamDevice ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void** address, size_t bytes, cudaMemPool_t, cudaStream_t) {
  return cudaMalloc(address, bytes);
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  add_work(stream, [=] { cudaFree(address); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (is_on_device(to) == (kind == cudaMemcpyDeviceToHost) ||
      is_on_device(from) == (kind == cudaMemcpyHostToDevice)) {
    return cudaErrorInvalidValue;
  }
  add_work(stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (!is_on_device(to)) return cudaErrorInvalidValue;
  emulation::enqueue(stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

// A test may ask for a driver that is too old, or a card that the code was not built for.
static bool has_fault(std::string_view part) {
  const char* asked = std::getenv("ORT_EXT_EMULATED_FAULT");
  return asked != nullptr && asked == part;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kStreamDevice + 1;
  return has_fault("driver") ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return has_fault("card") ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "emulated");
  properties->memoryPoolsSupported = 1;
  properties->major = 1;  // No code is built for this family, so the driver is asked.
  return cudaSuccess;
}
