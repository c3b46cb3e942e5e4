#include "ops/in_top_k.h"

namespace ort_ext {

Schema in_top_k_schema() {
  return {
      .name = "InTopK",
      .doc =
          "Whether fewer than k scores of each row exceed its target's. Give k as the input or "
          "as the attribute. A target out of range, or a score that is not finite, gives false.",
      .types = FloatTypes::codes(),
      .inputs = {{"predictions"},
                 {"targets", IndexTypes::codes()},
                 {.name = "k", .types = IndexTypes::codes(), .optional = true, .scalar = true}},
      .outputs = {{"hits", DType::kBool}},
      .attributes = {int_attribute("k")},
      .infer_shapes = [](std::span<const StaticInput> inputs, const Attributes&) -> StaticShapes {
        int64_t rows = kUnknownSize;
        for (const StaticInput& input : inputs.first(2)) {
          if (rows == kUnknownSize && input.shape && !input.shape->empty())
            rows = input.shape->at(0);
        }
        return {Shape{rows}};
      },
  };
}

InTopKPlan plan_in_top_k(const Context& context) {
  const Tensor &predictions = context.input(0), &targets = context.input(1), &k = context.input(2);
  if (static_cast<bool>(k) == context.attributes().has("k")) {
    fail("k must be given as the input or as the attribute, but ", k ? "both are" : "neither is",
         " set");
  }
  require_rank(predictions, 2);
  if (targets.shape != Shape{predictions.shape[0]}) {
    fail("targets has shape ", targets.shape, ", but must have shape [", predictions.shape[0],
         "] for predictions of shape ", predictions.shape);
  }
  return {predictions.data, targets.indices(), predictions.shape[0], predictions.shape[1],
          k ? k.indices()[0] : context.attributes().integer("k")};
}

}  // namespace ort_ext
