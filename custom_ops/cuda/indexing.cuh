// 64-bit index arithmetic on the device.
#pragma once

#include <bit>

#include "core/tensor.h"
#include "cuda/numbers.cuh"

namespace ort_ext::cuda {

ORT_EXT_DEVICE int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
ORT_EXT_DEVICE int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

// How many bits the numbers below `count` need; so also its logarithm, rounded up.
inline int bits_for(int64_t count) {
  return count <= 1 ? 0 : static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
}

// Divides any number in [0, 2^63) exactly, by multiplying: the device has no integer divider.
class Divisor {
 public:
  explicit Divisor(int64_t value = 1) : value_(value), shift_(bits_for(value)) {
    multiplier_ = static_cast<uint64_t>(((__uint128_t{1} << (63 + shift_)) + value - 1) / value);
  }

  ORT_EXT_INLINE int64_t value() const { return value_; }
  ORT_EXT_DEVICE int64_t quotient(int64_t n) const {
    return static_cast<int64_t>(__umul64hi(static_cast<uint64_t>(n) << 1, multiplier_) >> shift_);
  }
  ORT_EXT_DEVICE int64_t remainder(int64_t n) const { return n - quotient(n) * value_; }

 private:
  int64_t value_;
  int shift_;
  uint64_t multiplier_;
};

// The positions begin, begin + step, ... that are below end.
struct Span {
  int64_t begin, end, step = 1;

  ORT_EXT_DEVICE int64_t operator[](int i) const { return begin + i * step; }
  ORT_EXT_DEVICE bool has(int i) const { return (*this)[i] < end; }
  ORT_EXT_DEVICE void skip(int count) { begin += count * step; }
};

// Leaves `values` as they are if there is no array. Its type is settled outside the loop, which
// lets the loads overlap.
template <int kCount>
ORT_EXT_DEVICE void look_up(IndexArray array, const int64_t (&at)[kCount],
                            int64_t (&values)[kCount]) {
  const auto load = [&](const auto* typed) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = typed[at[i]];
  };
  if (array.type == DType::kInt64) load(static_cast<const int64_t*>(array.data));
  if (array.type == DType::kInt32) load(static_cast<const int32_t*>(array.data));
}

// The first position in [begin, end) from which `holds` is true, or end.
template <class Predicate>
ORT_EXT_DEVICE int64_t first_where(int64_t begin, int64_t end, Predicate holds) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (holds(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

}  // namespace ort_ext::cuda
