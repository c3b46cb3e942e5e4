// NumPy broadcasting, reduced to what a kernel needs.
#pragma once

#include <optional>

#include "core/tensor.h"

namespace ort_ext {

// An input of an element-wise operator, seen at the output's shape. Neighbouring axes that are
// both repeated or both not are merged, and the innermost axis comes first.
struct Operand {
  static constexpr int kMaxAxes = 8;

  const void* data = nullptr;
  int axes = 0;
  int64_t sizes[kMaxAxes] = {};
  int64_t strides[kMaxAxes] = {};  // In elements; 0 where the input repeats.

  ORT_EXT_HOST_DEVICE bool is_dense() const { return axes == 1 && strides[0] == 1; }

  // The input's element that goes with the output's element `position`.
  ORT_EXT_HOST_DEVICE int64_t offset(int64_t position) const {
    int64_t offset = 0;
    for (int axis = 0; axis + 1 < axes; ++axis) {
      offset += position % sizes[axis] * strides[axis];
      position /= sizes[axis];
    }
    return offset + position * strides[axes - 1];
  }
};

// Every element-wise operator's plan: out[i] is a function of each operand at i.
struct ElementwisePlan {
  DType type;  // Of the inputs.
  Shape shape;
  int64_t size;
  std::vector<Operand> operands;
};

// Takes the inputs that are present; each must broadcast to `shape`.
ElementwisePlan plan_elementwise(std::span<const Tensor> inputs, const Shape& shape);

// Works on static shapes too. None if two known sizes clash.
std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);

}  // namespace ort_ext
