#include "ops/scatter_along.h"

namespace ort_ext {

Schema scatter_along_schema() {
  return {
      .name = "ScatterAlong",
      .doc =
          "ScatterReduce along any axis, or along `span` axes as if they were one. The index is a "
          "vector, or "
          "has the shape of the updates.",
      .types = SegmentTypes::codes(),
      .inputs = {{"base"}, {"index", IndexTypes::codes()}, {"updates"}},
      .outputs = {{"out"}},
      .attributes = {int_attribute("axis", int64_t{0}), int_attribute("span", int64_t{1}),
                     choice_attribute("reduction",
                                      {"sum", "prod", "min", "max", "mean", "replace"}),
                     int_attribute("include_self", int64_t{1}),
                     choice_attribute("negative_ids", {"error", "wrap"})},
      .infer_shapes = shape_of_input<0>,
      .check_attributes = [](const Attributes& attributes) { attributes.flag("include_self"); },
  };
}

AlongPlan plan_scatter_along(const Context& context) {
  const Tensor &base = context.input(0), &index = context.input(1), &updates = context.input(2);
  const Attributes& attributes = context.attributes();
  const int64_t rank = std::ssize(base.shape), given = attributes.integer("axis"),
                span = attributes.integer("span");
  if (given < -rank || given >= rank) fail("axis is ", given, ", but base has shape ", base.shape);
  const int64_t axis = given < 0 ? given + rank : given;
  if (span < 1 || span > rank - axis)
    fail("span is ", span, ", but must be in [1, ", rank - axis, "]");

  const std::span<const int64_t> sizes = base.shape;
  Shape wanted = base.shape;
  wanted.erase(wanted.begin() + axis + 1, wanted.begin() + axis + span);
  if (updates.rank() == wanted.size()) wanted[axis] = updates.shape[axis];
  if (updates.shape != wanted) {
    fail("updates has shape ", updates.shape, ", but must differ from base, ", base.shape,
         ", only along axis ", axis);
  }
  const bool is_vector = index.shape == Shape{wanted[axis]};
  if (!is_vector && index.shape != wanted) {
    fail("index has shape ", index.shape, ", but must have shape ", Shape{wanted[axis]}, " or ",
         wanted);
  }
  require_sortable(updates);
  return {product(sizes.first(axis)),
          product(sizes.subspan(axis, span)),
          wanted[axis],
          product(sizes.subspan(axis + span)),
          index.indices(),
          !is_vector,
          attributes.integer("reduction") > static_cast<int>(Reduction::kMean),
          attributes.choice<bool>("negative_ids") ? NegativeIds::kWrap : NegativeIds::kError};
}

SegmentPlan AlongPlan::as_segments(const Context& context, int64_t width, IndexArray ids) const {
  const Tensor &base = context.input(0), &data = context.input(2);
  const int64_t count = data.size() / width;
  const Start start =
      context.attributes().flag("include_self") ? Start::kBase : Start::kBaseIfEmpty;
  return {
      .type = base.type,
      .messages = {.count = count, .data = data.data, .rows = count, .width = width, .indices = {}},
      .segments = {checked_segment_count("the number of places in base", base.size() / width), ids},
      .finish = {context.attributes().choice<Reduction>("reduction"), start},
      .base = base.data,
      .given_shape = base.shape};
}

void fail_on_bad_position(const AlongPlan& plan, int64_t count) {
  for (int64_t at = 0; at < count; ++at) {
    if (plan.position_at(at) >= 0) continue;
    fail("index[", at, "] is ", plan.index[at], ", but must be in [",
         plan.negative_ids == NegativeIds::kWrap ? -plan.positions : 0, ", ", plan.positions, ")");
  }
  fail("the index changed during the run");
}

}  // namespace ort_ext
