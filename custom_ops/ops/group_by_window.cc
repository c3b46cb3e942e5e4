#include "ops/group_by_window.h"

#include "ops/segments.h"

namespace ort_ext {

Schema group_by_window_schema() {
  return {
      .name = "GroupByWindow",
      .doc =
          "Groups positions by key into windows of window_size. Full windows come in the order "
          "that they fill, then the partial ones by ascending key.",
      .types = {DType::kInt64},
      .inputs = {{"keys"}},
      .outputs = {{"order"}, {"offsets"}, {"window_keys"}},
      .attributes = {required(int_attribute("window_size"))},
      .infer_shapes = [](std::span<const StaticInput> inputs, const Attributes&) -> StaticShapes {
        const Shape vector = {kUnknownSize};
        return {inputs[0].shape.value_or(vector), vector, vector};
      },
      .check_attributes =
          [](const Attributes& attributes) {
            const int64_t size = attributes.integer("window_size");
            if (size <= 0) fail("window_size is ", size, ", but must be positive");
          },
  };
}

GroupByWindowPlan plan_group_by_window(const Context& context) {
  const Tensor& keys = context.input(0);
  require_rank(keys, 1);
  require_sortable(keys);
  return {keys.as<int64_t>(), keys.size(), context.attributes().integer("window_size")};
}

}  // namespace ort_ext
