#include "ops/sparsemax.h"

namespace ort_ext {

std::vector<Schema> sparsemax_schemas() {
  const Schema forward = {
      .name = "Sparsemax",
      .doc = "Projects each row along axis onto the probability simplex. -inf masks a score.",
      .types = FloatTypes::codes(),
      .inputs = {{"x"}},
      .outputs = {{"y"}},
      .attributes = {int_attribute("axis", int64_t{-1})},
      .infer_shapes = shape_of_input<0>,
  };
  Schema gradient = forward;
  gradient.name = "SparsemaxGrad";
  gradient.doc = "Where y > 0, dx is dy minus its mean over those places of the row; else 0.";
  gradient.inputs = {{"dy"}, {"y"}};
  gradient.outputs = {{"dx"}};
  return {forward, gradient};
}

SparsemaxPlan plan_sparsemax(const Context& context) {
  const Tensor& x = context.inputs().back();
  require_same_shape(context.input(0), x);
  const auto rank = static_cast<int64_t>(x.rank());
  int64_t axis = context.attributes().integer("axis");
  if (axis < -rank || axis >= rank) {
    fail("axis is ", axis, ", but must be in [", -rank, ", ", rank, ") for ", x.name, " of shape ",
         x.shape);
  }
  if (axis < 0) axis += rank;
  if (x.size() == 0) return {};
  const std::span<const int64_t> shape = x.shape;
  return {product(shape.first(axis)), shape[axis], product(shape.subspan(axis + 1))};
}

}  // namespace ort_ext
