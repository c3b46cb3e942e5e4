#include "cuda/sort.h"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

namespace ort_ext::cuda {
namespace {

// CUB's algorithms are called twice: first with no memory, to say how much they need.
template <class Algorithm>
void run_with_scratch(Stream& stream, Algorithm algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  check(algorithm(stream.scratch<char>(static_cast<int64_t>(bytes)), bytes));
}

}  // namespace

void Entries::sort(Stream& stream, int bits) {
  cub::DoubleBuffer<uint64_t> buffers(current, spare);
  run_with_scratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortKeys(scratch, bytes, buffers, count, kPositionBits,
                                          kPositionBits + bits, stream.handle());
  });
  current = buffers.Current();
  spare = buffers.Alternate();
}

void exclusive_sum(Stream& stream, int64_t* values, int64_t count) {
  run_with_scratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, values, values, count, stream.handle());
  });
}

}  // namespace ort_ext::cuda
