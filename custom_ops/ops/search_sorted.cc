#include "ops/search_sorted.h"

namespace ort_ext {

Schema search_sorted_schema() {
  return {
      .name = "SearchSorted",
      .doc =
          "For each value, how many elements of the sorted row are less than it or, on the right "
          "side, not "
          "greater. One row serves all values, or each row of values has its own.",
      .types = SearchTypes::codes(),
      .inputs = {{"sorted"}, {"values"}},
      .outputs = {{"places", DType::kInt64}},
      .attributes = {choice_attribute("side", {"left", "right"})},
      .infer_shapes = shape_of_input<1>,
  };
}

SearchPlan plan_search_sorted(const Context& context) {
  const Tensor &sorted = context.input(0), &values = context.input(1);
  const bool is_shared = sorted.rank() == 1;
  if (!is_shared &&
      (sorted.rank() == 0 || sorted.rank() != values.rank() ||
       !std::equal(sorted.shape.begin(), sorted.shape.end() - 1, values.shape.begin()))) {
    fail("sorted has shape ", sorted.shape,
         ", but must be a vector, or differ only in its last size from values, ", values.shape);
  }
  return {sorted.data,
          values.data,
          values.size(),
          sorted.shape.back(),
          is_shared ? values.size() : values.shape.back(),
          context.attributes().choice<bool>("side")};
}

}  // namespace ort_ext
