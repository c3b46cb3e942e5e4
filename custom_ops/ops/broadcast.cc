#include "ops/broadcast.h"

#include <algorithm>

#include "core/schema.h"

namespace ort_ext {
namespace {

// Counts axes from the innermost, with 1s beyond the rank.
int64_t size_from_end(const Shape& shape, size_t axis) {
  return axis < shape.size() ? shape[shape.size() - 1 - axis] : 1;
}

Operand view_at(const Tensor& input, const Shape& shape, int64_t size) {
  const Operand dense = {.data = input.data, .axes = 1, .sizes = {size}, .strides = {1}};
  if (input.shape == shape) return dense;
  if (broadcast_shapes(input.shape, shape) != shape) {
    fail(input.name, " has shape ", input.shape, ", but must broadcast to ", shape);
  }
  if (size <= 1) return dense;

  Operand operand = {.data = input.data};
  int64_t stride = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t extent = size_from_end(shape, axis);
    if (extent == 1) continue;
    const bool repeats = size_from_end(input.shape, axis) == 1;
    if (operand.axes > 0 && repeats == (operand.strides[operand.axes - 1] == 0)) {
      operand.sizes[operand.axes - 1] *= extent;
    } else if (operand.axes < Operand::kMaxAxes) {
      operand.sizes[operand.axes] = extent;
      operand.strides[operand.axes++] = repeats ? 0 : stride;
    } else {
      fail(input.name, " has shape ", input.shape, ", but broadcasting to ", shape,
           " may alternate between repeated and whole axes at most ", Operand::kMaxAxes, " times");
    }
    if (!repeats) stride *= extent;
  }
  return operand;
}

}  // namespace

ElementwisePlan plan_elementwise(std::span<const Tensor> inputs, const Shape& shape) {
  ElementwisePlan plan = {inputs[0].type, shape, product(shape), {}};
  plan.operands.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    if (input) plan.operands.push_back(view_at(input, shape, plan.size));
  }
  return plan;
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  Shape shape(std::max(a.size(), b.size()));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t x = size_from_end(a, axis), y = size_from_end(b, axis);
    int64_t& size = shape[shape.size() - 1 - axis];
    if (x == y || y == 1) {
      size = x;
    } else if (x == 1) {
      size = y;
    } else if (x >= 0 && y >= 0) {
      return std::nullopt;
    } else {
      size = std::max({x, y, kUnknownSize});  // A known size wins; two names may differ.
    }
  }
  return shape;
}

}  // namespace ort_ext
