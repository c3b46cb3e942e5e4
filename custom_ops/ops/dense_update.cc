#include "ops/dense_update.h"

namespace ort_ext {

Schema dense_update_schema() {
  return {
      .name = "DenseUpdate",
      .doc =
          "Assigns update to params, adds it or subtracts it. Bind out to the buffer of params "
          "to update state in place, if no other node reads params.",
      .types = float_and_integer_codes(),
      .inputs = {{"params"}, {"update"}},
      .outputs = {{"out"}},
      .attributes = {required(choice_attribute("mode", {"assign", "add", "sub"}))},
      .infer_shapes = shape_of_input<0>,
      .in_place = true,
  };
}

DenseUpdatePlan plan_dense_update(const Context& context) {
  require_same_shape(context.input(1), context.input(0));
  const auto mode = context.attributes().choice<UpdateMode>("mode");
  ElementwisePlan elements = plan_elementwise(
      context.inputs().subspan(mode == UpdateMode::kAssign ? 1 : 0), context.input(0).shape);
  IntegerTypes::visit(elements.type,
                      [&]<class T>(T) { elements.type = dtype_of<std::make_unsigned_t<T>>(); });
  return {mode, std::move(elements)};
}

}  // namespace ort_ext
