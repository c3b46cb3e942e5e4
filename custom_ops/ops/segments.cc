#include "ops/segments.h"

#include <algorithm>
#include <array>

namespace ort_ext {
namespace {

bool starts_with(const Shape& shape, std::span<const int64_t> prefix) {
  return prefix.size() <= shape.size() && std::equal(prefix.begin(), prefix.end(), shape.begin());
}

void require_rows(const Tensor& tensor) {
  if (tensor.rank() == 0) fail(tensor.name, " has shape [], but must have rank 1 or more");
}

// `shape` is the messages' shape, of which `leading` axes count the messages.
void plan_weights(const Tensor& weights, const Shape& shape, size_t leading, Messages& messages) {
  std::span<const int64_t> prefix = weights.shape;
  while (!prefix.empty() && prefix.back() == 1) prefix = prefix.first(prefix.size() - 1);
  if (!starts_with(shape, prefix)) {
    fail("weights has shape ", weights.shape, ", but must be a prefix of the messages' shape, ",
         shape, ", with or without trailing 1s");
  }
  if (messages.count == 0 || messages.width == 0) return;
  messages.weighted = true;
  messages.weights = weights.data;
  if (prefix.size() < leading) {
    messages.messages_per_weight = messages.count / product(prefix);
  } else {
    messages.weights_per_message = product(prefix.subspan(leading));
  }
  messages.columns_per_weight = messages.width / messages.weights_per_message;
}

// `per_message` has one element for each message.
SegmentPlan plan_messages(const Tensor& data, const Tensor& per_message, const Tensor& indices,
                          const Tensor& weights) {
  if (indices) {
    require_rows(data);
    require_rank(indices, 1);
    require_same_shape(per_message, indices);
  } else if (!starts_with(data.shape, per_message.shape)) {
    fail(per_message.name, " has shape ", per_message.shape,
         ", but must be a prefix of the shape of ", data.name, ", ", data.shape);
  }
  require_sortable(per_message);

  const size_t leading = per_message.rank();
  Shape row_shape(data.shape.begin() + leading, data.shape.end());
  Messages messages = {.count = per_message.size(),
                       .data = data.data,
                       .rows = indices ? data.shape[0] : per_message.size(),
                       .width = product(row_shape),
                       .indices = indices.indices()};
  if (weights) {
    Shape shape = data.shape;
    if (indices) shape[0] = messages.count;
    plan_weights(weights, shape, leading, messages);
  }
  return {data.type, messages, {}, {}, nullptr, std::move(row_shape)};
}

Segments plan_ids(const Context& context, const Tensor& ids, int64_t count) {
  const auto negative_ids = context.attributes().choice<NegativeIds>("negative_ids");
  if (negative_ids == NegativeIds::kWrap && count == kUnknownSize) {
    fail("negative_ids is 'wrap', but that needs the input num_segments");
  }
  return {count, ids.indices(), negative_ids};
}

int64_t read_num_segments(const Tensor& input) {
  return input ? checked_segment_count(input.name, input.indices()[0]) : kUnknownSize;
}

Reduction read_reduction(const Context& context) {
  const auto reduction = context.attributes().choice<Reduction>("reduction");
  const Tensor& data = context.input(0);
  if (reduction == Reduction::kSqrtN && IndexTypes::visit(data.type, [](auto) {})) {
    fail("reduction is 'sqrt_n', but that needs floats, and ", data.name, " is ", data.type);
  }
  return reduction;
}

void plan_offsets(const Context& context, const Tensor& offsets, SegmentPlan& plan) {
  require_rank(offsets, 1);
  const bool has_last_offset = context.attributes().flag("include_last_offset");
  if (has_last_offset && offsets.size() == 0) {
    fail("offsets has shape [0], but include_last_offset needs at least one");
  }
  plan.segments = {
      .count = checked_segment_count("the number of bags", offsets.size() - has_last_offset),
      .ids = {},
      .offsets = offsets.indices(),
      .has_last_offset = has_last_offset};
  if (offsets.size() == 0) plan.messages.count = 0;
}

void plan_padding(const Context& context, SegmentPlan& plan) {
  if (context.attributes().has("padding_idx")) {
    const int64_t index = context.attributes().integer("padding_idx"), rows = plan.messages.rows;
    plan.messages.padding_row = plan.messages.row_for(index);
    if (plan.messages.padding_row < 0) {
      fail("padding_idx is ", index, ", but must be in [", -rows, ", ", rows, ")");
    }
  }
}

// The last axis of the indices runs along a bag.
SegmentPlan plan_padded(const Tensor& table, const Tensor& indices, const Tensor& weights) {
  require_rows(indices);
  const Tensor flat = {indices.name, indices.type, {indices.size()}, indices.data};
  SegmentPlan plan = plan_messages(table, flat, flat, {});
  Shape shape = indices.shape;
  shape.insert(shape.end(), plan.row_shape.begin(), plan.row_shape.end());
  if (weights) plan_weights(weights, shape, indices.rank(), plan.messages);
  plan.bag_axes = Shape(indices.shape.begin(), indices.shape.end() - 1);
  plan.segments.count = checked_segment_count("the number of bags", product(*plan.bag_axes));
  return plan;
}

Reduction read_pooling(const Context& context) {
  using enum Reduction;
  return std::array{kSum, kMean, kMin, kMax}[context.attributes().integer("reduction")];
}

void fail_if_bad_id(const SegmentPlan& plan) {
  Segments segments = plan.segments;
  if (segments.count == kUnknownSize) segments.count = kMaxSegments;
  for (int64_t e = 0; e < plan.messages.count; ++e) {
    const int64_t id = segments.ids[e];
    if (segments.segment_for(id) >= 0) continue;
    const int64_t lowest = segments.negative_ids == NegativeIds::kWrap ? -segments.count : 0;
    throw BadIndex(concat(
        "segment_ids[", e, "] is ", id, ", but must be in [", lowest, ", ", segments.count, ")",
        id < 0 && segments.negative_ids == NegativeIds::kError ? ", since negative_ids is 'error'"
                                                               : ""));
  }
}

// Returns how many messages the bags hold.
int64_t fail_if_bad_offset(const SegmentPlan& plan) {
  const Segments& bags = plan.segments;
  int64_t previous = 0;
  for (int64_t bag = 0; bag < bags.count + bags.has_last_offset; ++bag) {
    const int64_t offset = bags.offsets[bag];
    if (bag == 0 && offset != 0) fail("offsets[0] is ", offset, ", but must be 0");
    if (offset < previous || offset > plan.messages.count) {
      fail("offsets[", bag, "] is ", offset, ", but must be in [", previous, ", ",
           plan.messages.count, "]: offsets never decrease and stay within indices");
    }
    previous = offset;
  }
  return bags.has_last_offset ? previous : plan.messages.count;
}

}  // namespace

int64_t checked_segment_count(std::string_view what, int64_t count) {
  if (count < 0 || count > kMaxSegments) {
    fail(what, " is ", count, ", but must be in [0, ", kMaxSegments, "]");
  }
  return count;
}

void require_sortable(const Tensor& ids) {
  if (ids.size() > kMaxMessages) {
    fail(ids.name, " has shape ", ids.shape, ", but may have at most 2^", kPositionBits,
         " elements");
  }
}

Shape SegmentPlan::output_shape() const {
  if (given_shape) return *given_shape;
  Shape shape = bag_axes.value_or(Shape{segments.count});
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  return shape;
}

bool SegmentPlan::has_large_output() const {
  constexpr int64_t kLargeOutput = 1 << 26;
  return segments.count > kLargeOutput / std::max<int64_t>(messages.width, 1);
}

bool SegmentPlan::set_count_from(int64_t largest_id) {
  if (largest_id >= kMaxSegments) return false;
  segments.count = std::max<int64_t>(largest_id + 1, 0);
  return true;
}

SegmentPlan plan_segment_reduce(const Context& context) {
  const Tensor& ids = context.input(1);
  SegmentPlan plan = plan_messages(context.input(0), ids, context.input(3), context.input(4));
  plan.segments = plan_ids(context, ids, read_num_segments(context.input(2)));
  plan.hints = IdHints::of(context.attributes());
  const Reduction reduction = read_reduction(context);
  const bool extreme = context.attributes().choice<bool>("empty") &&
                       (reduction == Reduction::kMin || reduction == Reduction::kMax);
  plan.finish = {reduction, extreme ? Start::kExtreme : Start::kNothing};
  return plan;
}

SegmentPlan plan_scatter_reduce(const Context& context) {
  const Tensor &base = context.input(0), &ids = context.input(1);
  SegmentPlan plan = plan_messages(context.input(2), ids, context.input(3), context.input(4));
  require_rows(base);
  plan.segments =
      plan_ids(context, ids, checked_segment_count("the length of base", base.shape[0]));
  plan.hints = IdHints::of(context.attributes());
  if (base.shape != plan.output_shape()) {
    fail("base has shape ", base.shape, ", but must have shape ", plan.output_shape(),
         " for data of shape ", context.input(2).shape);
  }
  plan.base = base.data;
  plan.finish = {read_reduction(context),
                 context.attributes().flag("include_self") ? Start::kBase : Start::kBaseIfEmpty};
  return plan;
}

SegmentPlan plan_embedding_bag(const Context& context) {
  const Tensor &indices = context.input(1), &offsets = context.input(2);
  SegmentPlan plan = plan_messages(context.input(0), indices, indices, context.input(3));
  plan_offsets(context, offsets, plan);
  plan_padding(context, plan);
  plan.finish = {read_reduction(context), Start::kNothing};
  return plan;
}

SegmentPlan plan_padded_bag(const Context& context) {
  SegmentPlan plan = plan_padded(context.input(0), context.input(1), context.input(2));
  plan.finish = {read_pooling(context), Start::kNothing};
  return plan;
}

SegmentPlan plan_quantized_bag(const Context& context) {
  const Tensor &indices = context.input(1), &offsets = context.input(2),
               &weights = context.input(3);
  Tensor table = context.input(0);
  int64_t width = 0;
  const Codes codes =
      plan_codes(table, context.input(4), context.input(5), context.attributes(), width);
  table.type = DType::kFloat32, table.shape[1] = width;
  if (weights) require_same_shape(weights, indices);
  SegmentPlan plan = offsets ? plan_messages(table, indices, indices, weights)
                             : plan_padded(table, indices, weights);
  if (offsets) plan_offsets(context, offsets, plan);
  plan_padding(context, plan);
  plan.messages.codes = codes;
  plan.finish = {read_pooling(context), Start::kNothing};
  return plan;
}

SegmentPlan plan_segment_softmax(const Context& context) {
  const Tensor& ids = context.input(1);
  SegmentPlan plan = plan_messages(context.input(0), ids, {}, {});
  plan.segments = plan_ids(context, ids, read_num_segments(context.input(2)));
  plan.hints = IdHints::of(context.attributes());
  return plan;
}

SegmentPlan plan_sort_segments(const Context& context) {
  const Tensor &ids = context.input(0), &indices = context.input(2);
  require_rank(ids, 1);
  if (indices) require_same_shape(indices, ids);
  SegmentPlan plan = plan_messages(ids, ids, {}, {});
  plan.segments = plan_ids(context, ids, read_num_segments(context.input(1)));
  plan.hints = IdHints::of(context.attributes());
  return plan;
}

void fail_on_bad_index(const SegmentPlan& plan) {
  const Messages& messages = plan.messages;
  int64_t count = messages.count;
  if (plan.segments.offsets) {
    count = fail_if_bad_offset(plan);
  } else {
    fail_if_bad_id(plan);
  }
  for (int64_t e = 0; messages.indices && e < count; ++e) {
    if (messages.row_for(messages.indices[e]) >= 0) continue;
    fail("indices[", e, "] is ", messages.indices[e], ", but must be in [", -messages.rows, ", ",
         messages.rows, ")");
  }
  if (plan.hints.are_sorted) fail("ids_are_sorted is 1, but the ids are not");
  fail("the ids or indices changed during the run");
}

}  // namespace ort_ext
