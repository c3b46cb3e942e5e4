#include "ops/pairwise_dot.h"

namespace ort_ext {
namespace {

bool has_right_rank(const Shape& shape) { return shape.size() == 2 || shape.size() == 3; }
int64_t features_in(const Shape& shape) { return shape.size() == 2 ? 1 : shape[1]; }

Pairs read_pairs(const Attributes& attributes, int features) {
  return {attributes.choice<Pairs::Part>("pairs"), attributes.integer("diagonal") != 0, features};
}

Shape shape_for(int64_t samples, Pairs pairs) {
  if (pairs.part != Pairs::Part::kAll) return {samples, pairs.count()};
  return {samples, pairs.features, pairs.features};
}

StaticShapes infer_shape(std::span<const StaticInput> inputs, const Attributes& attributes) {
  int64_t samples = kUnknownSize, features = 0;
  for (const StaticInput& input : inputs) {
    if (!input.shape || !has_right_rank(*input.shape)) return {std::nullopt};
    const int64_t here = features_in(*input.shape);
    if (here < 0 || here > kMaxFeatures - features) return {std::nullopt};
    features += here;
    if (samples == kUnknownSize) samples = input.shape->front();
  }
  return {shape_for(samples, read_pairs(attributes, static_cast<int>(features)))};
}

}  // namespace

Schema pairwise_dot_schema() {
  return {
      .name = "PairwiseDot",
      .doc =
          "The dot products of each sample's features with one another, as in DLRM: the whole "
          "matrix, or a triangle of it row by row. Each input holds one feature or several.",
      .types = FloatTypes::codes(),
      .inputs = {{.name = "features", .variadic = true}},
      .outputs = {{"products"}},
      .attributes = {choice_attribute("pairs", {"all", "lower", "upper"}),
                     int_attribute("diagonal", int64_t{0})},
      .infer_shapes = infer_shape,
      .check_attributes = [](const Attributes& attributes) { attributes.flag("diagonal"); },
  };
}

Shape PairwiseDotPlan::output_shape() const { return shape_for(samples, pairs); }

PairwiseDotPlan plan_pairwise_dot(const Context& context) {
  const Shape& first = context.input(0).shape;
  PairwiseDotPlan plan = {};
  int count = 0;
  for (size_t i = 0; i < context.inputs().size(); ++i) {
    const Tensor& input = context.input(i);
    const Shape& shape = input.shape;
    if (!has_right_rank(shape))
      fail("features[", i, "] has shape ", shape, ", but must have rank 2 or 3");
    if (shape.front() != first.front() || shape.back() != first.back()) {
      fail("features[", i, "] has shape ", shape,
           ", but must have the first and last sizes of features[0], ", first);
    }
    const int64_t here = features_in(shape);
    if (here > kMaxFeatures - count) {
      fail("features[", i, "] has shape ", shape, ", but all together may hold at most ",
           kMaxFeatures, " features");
    }
    const int64_t width = input.size() == 0 ? 0 : shape.back();
    for (int64_t k = 0; k < here; ++k) {
      plan.features[count++] = {input.as<std::byte>() + k * width * size_of(input.type),
                                here * width};
    }
  }
  plan.samples = first.front();
  plan.width = first.back();
  plan.pairs = read_pairs(context.attributes(), count);
  return plan;
}

}  // namespace ort_ext
