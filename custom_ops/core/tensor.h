// A view of an input, which the runtime owns.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"

namespace ort_ext {

using Shape = std::vector<int64_t>;

// Part of an empty tensor's shape can overflow although the whole does not.
inline int64_t product(std::span<const int64_t> sizes) {
  int64_t count = 1;
  bool overflow = false;
  for (int64_t size : sizes) {
    if (size == 0) return 0;
    overflow |= __builtin_mul_overflow(count, size, &count);
  }
  if (overflow) fail("shape ", Shape(sizes.begin(), sizes.end()), " has more than 2^63 elements");
  return count;
}

ORT_EXT_HOST_DEVICE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
ORT_EXT_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// int32 or int64 values behind one type, so that kernels are not instantiated for each.
struct IndexArray {
  const void* data = nullptr;
  DType type = DType::kUndefined;

  ORT_EXT_HOST_DEVICE explicit operator bool() const { return type != DType::kUndefined; }
  ORT_EXT_HOST_DEVICE int64_t operator[](int64_t i) const {
    return type == DType::kInt64 ? static_cast<const int64_t*>(data)[i]
                                 : static_cast<const int32_t*>(data)[i];
  }
  // Where value i lies; null if there is no array.
  const void* address_of(int64_t i) const {
    return data ? static_cast<const char*>(data) + i * (type == DType::kInt64 ? 8 : 4) : nullptr;
  }
};

struct Tensor {
  std::string_view name;
  DType type = DType::kUndefined;  // Undefined for an omitted input.
  Shape shape;
  const void* data = nullptr;

  explicit operator bool() const { return type != DType::kUndefined; }
  size_t rank() const { return shape.size(); }
  int64_t size() const { return product(shape); }
  IndexArray indices() const { return {data, type}; }

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
};

inline void require_rank(const Tensor& tensor, size_t rank) {
  if (tensor.rank() != rank) {
    fail(tensor.name, " has shape ", tensor.shape, ", but must have rank ", rank);
  }
}

inline void require_same_shape(const Tensor& tensor, const Tensor& other) {
  if (tensor.shape != other.shape) {
    fail(tensor.name, " has shape ", tensor.shape, ", but must have the shape of ", other.name,
         ", ", other.shape);
  }
}

}  // namespace ort_ext
