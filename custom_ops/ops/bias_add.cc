#include "ops/bias_add.h"

namespace ort_ext {

Schema bias_add_schema() {
  return {
      .name = "BiasAdd",
      .doc =
          "y = activation(x + bias + residual), in one pass. The bias broadcasts to x, and the "
          "residual has the shape of x.",
      .types = FloatTypes::codes(),
      .inputs = {{"x"}, {"bias"}, {.name = "residual", .optional = true}},
      .outputs = {{"y"}},
      .attributes = {choice_attribute("activation", {"none", "relu"})},
      .infer_shapes = shape_of_input<0>,
      .in_place = true,
  };
}

BiasAddPlan plan_bias_add(const Context& context) {
  const Tensor &x = context.input(0), &residual = context.input(2);
  if (residual) require_same_shape(residual, x);
  return {context.attributes().choice<bool>("activation"),
          plan_elementwise(context.inputs(), x.shape)};
}

}  // namespace ort_ext
