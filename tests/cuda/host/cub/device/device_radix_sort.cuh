// CUB's sort, on Thrust's host system.
#pragma once

#include <cuda_runtime.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>

#include <cstring>

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : buffers{current, alternate} {}

  T* Current() const { return buffers[0]; }
  T* Alternate() const { return buffers[1]; }

  T* buffers[2];
};

struct DeviceRadixSort {
  // The result always changes buffers, and the other one is spoilt.
  static cudaError_t SortKeys(void* scratch, size_t& bytes, DoubleBuffer<uint64_t>& keys,
                              int64_t count, int begin_bit, int end_bit, cudaStream_t stream) {
    if (begin_bit >= end_bit || end_bit > 64) return cudaErrorInvalidValue;
    bytes = 1;
    if (!scratch) return cudaSuccess;
    emulation::enqueue(stream, [=, from = keys.Current(), to = keys.Alternate()] {
      const auto bits = [=](uint64_t key) {
        return key << (64 - end_bit) >> (64 - end_bit + begin_bit);
      };
      std::memcpy(to, from, count * sizeof(uint64_t));
      std::memset(from, 0x7b, count * sizeof(uint64_t));
      thrust::stable_sort(thrust::host, to, to + count,
                          [=](uint64_t a, uint64_t b) { return bits(a) < bits(b); });
      *static_cast<char*>(scratch) = 0;
    });
    std::swap(keys.buffers[0], keys.buffers[1]);
    return cudaSuccess;
  }
};

}  // namespace cub
