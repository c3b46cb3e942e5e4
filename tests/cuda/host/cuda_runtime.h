// Stands in for the toolkit's header, so that a C++ compiler builds the kernels and their launches
// unchanged. threads.cc runs the blocks, and runtime.cc stands in for the runtime library.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#undef __shared__
#define __shared__ static  // Blocks run one at a time.
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#define __CUDA_ARCH_LIST__ 0

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulation {

[[noreturn]] void fault(const char* what);

// The work runs only when the host waits for the stream, as late as a device might run it.
void enqueue(cudaStream_t stream, std::function<void()> work);

void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);

// Each waits for the whole warp or block, which must call it from the same line.
std::span<const uint32_t, 32> exchange_in_warp(unsigned mask, uint32_t value, int line);
bool barrier(bool vote, int line);

}  // namespace emulation

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  static_assert((sizeof(Parameters) + ...) <= 4096);
  const dim3 grid = config->gridDim, block = config->blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  emulation::enqueue(config->stream,
                     [=] { emulation::run_grid(grid, block, [&] { kernel(arguments...); }); });
  return cudaSuccess;
}

inline void __syncthreads(int line = __builtin_LINE()) { emulation::barrier(false, line); }

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return emulation::barrier(vote, line);
}

inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  const auto votes = emulation::exchange_in_warp(mask, vote, line);
  static constexpr uint32_t kNone[32] = {};
  return !std::ranges::equal(votes, kNone);
}

inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int distance,
                                int line = __builtin_LINE()) {
  return emulation::exchange_in_warp(mask, value, line)[threadIdx.x % 32 ^ distance];
}

inline void __stwb(uint4* to, uint4 value) { *to = value; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }

// Threads take turns, so these are atomic as they stand. Floats are left out on purpose.
template <std::integral T>
T atomicAdd(T* target, T value) {
  return std::exchange(*target, *target + value);
}
template <std::integral T>
T atomicMax(T* target, T value) {
  return std::exchange(*target, std::max(*target, value));
}
template <std::integral T>
T atomicCAS(T* target, T expected, T value) {
  return std::exchange(*target, *target == expected ? value : *target);
}
template <std::integral T>
T atomicOr(T* target, T value) {
  return std::exchange(*target, *target | value);
}
