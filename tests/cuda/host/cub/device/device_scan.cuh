// CUB's scan, on Thrust's host system.
#pragma once

#include <cuda_runtime.h>
#include <thrust/execution_policy.h>
#include <thrust/scan.h>

namespace cub {

struct DeviceScan {
  static cudaError_t ExclusiveSum(void* scratch, size_t& bytes, const int64_t* in, int64_t* out,
                                  int64_t count, cudaStream_t stream) {
    bytes = 1;
    if (!scratch) return cudaSuccess;
    emulation::enqueue(stream, [=] {
      thrust::exclusive_scan(thrust::host, in, in + count, out);
      *static_cast<char*>(scratch) = 0;
    });
    return cudaSuccess;
  }
};

}  // namespace cub
