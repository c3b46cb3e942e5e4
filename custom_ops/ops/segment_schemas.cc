#include <algorithm>

#include "ops/segments.h"

namespace ort_ext {
namespace {

// [rows] followed by the data's shape without its leading axes.
StaticShapes rows_like(int64_t rows, const std::optional<Shape>& data, size_t leading) {
  if (!data || data->size() < leading) return {std::nullopt};
  Shape shape(data->size() - leading + 1, rows);
  std::copy(data->begin() + leading, data->end(), shape.begin() + 1);
  return {shape};
}

StaticShapes segment_reduce_shape(std::span<const StaticInput> inputs, const Attributes&) {
  const StaticInput &data = inputs[0], &ids = inputs[1], &count = inputs[2], &indices = inputs[3];
  if (!indices.present && !ids.shape) return {std::nullopt};
  return rows_like(count.count, data.shape, indices.present ? 1 : ids.shape->size());
}

StaticShapes embedding_bag_shape(std::span<const StaticInput> inputs,
                                 const Attributes& attributes) {
  const std::optional<Shape>& offsets = inputs[2].shape;
  int64_t bags = offsets && offsets->size() == 1 ? offsets->front() : kUnknownSize;
  if (attributes.integer("include_last_offset") != 0) bags = bags > 0 ? bags - 1 : kUnknownSize;
  return rows_like(bags, inputs[0].shape, 1);
}

StaticShapes padded_bag_shape(std::span<const StaticInput> inputs, const Attributes&) {
  const std::optional<Shape>&table = inputs[0].shape, &indices = inputs[1].shape;
  if (!table || !indices || table->empty() || indices->empty()) return {std::nullopt};
  Shape shape(indices->begin(), indices->end() - 1);
  shape.insert(shape.end(), table->begin() + 1, table->end());
  return {shape};
}

StaticShapes quantized_bag_shape(std::span<const StaticInput> inputs,
                                 const Attributes& attributes) {
  StaticInput decoded[] = {inputs[0], inputs[1], inputs[2]};
  const bool is_matrix = inputs[0].shape && inputs[0].shape->size() == 2;
  decoded[0].shape = {
      kUnknownSize, is_matrix ? decoded_width(inputs[0].shape->back(), attributes) : kUnknownSize};
  return (inputs[2].present ? embedding_bag_shape : padded_bag_shape)(std::span(decoded),
                                                                      attributes);
}

StaticShapes sort_segments_shapes(std::span<const StaticInput> inputs,
                                  const Attributes& attributes) {
  const bool drops = attributes.choice<NegativeIds>("negative_ids") == NegativeIds::kDrop;
  const std::optional<Shape>& ids = inputs[0].shape;
  const Shape shape = {!drops && ids && ids->size() == 1 ? ids->front() : kUnknownSize};
  return {shape, shape};
}

}  // namespace

std::vector<Attribute> IdHints::after(std::vector<Attribute> attributes) {
  for (const auto name : {"ids_are_checked", "ids_are_sorted"})
    attributes.push_back(int_attribute(name, int64_t{0}));
  return attributes;
}

IdHints IdHints::of(const Attributes& attributes) {
  return {attributes.flag("ids_are_checked"), attributes.flag("ids_are_sorted")};
}

std::vector<Schema> segment_schemas() {
  const Input ids = {"segment_ids", IndexTypes::codes()};
  const Input num_segments = {
      .name = "num_segments", .types = IndexTypes::codes(), .optional = true, .scalar = true};
  const Input indices = {.name = "indices", .types = IndexTypes::codes(), .optional = true};
  const Input weights = {.name = "weights", .optional = true};
  const Attribute negative_ids = choice_attribute("negative_ids", {"error", "drop", "wrap"});
  const Attribute reduction =
      choice_attribute("reduction", {"sum", "prod", "min", "max", "mean", "sqrt_n"});
  Attribute scatter_reduction = reduction;
  scatter_reduction.choices.pop_back();
  const Attribute pooling = choice_attribute("reduction", {"sum", "mean", "min", "max"});
  const auto check_last_offset = [](const Attributes& attributes) {
    attributes.flag("include_last_offset");
  };

  return {
      {
          .name = "SegmentReduce",
          .doc = "Reduces message e, which is data[e] or data[indices[e]] times weights[e], into "
                 "row segment_ids[e] of the output. The ids may come in any order.",
          .types = SegmentTypes::codes(),
          .inputs = {{"data"}, ids, num_segments, indices, weights},
          .outputs = {{"out"}},
          .attributes = IdHints::after(
              {reduction, negative_ids, choice_attribute("empty", {"zero", "extreme"})}),
          .infer_shapes = segment_reduce_shape,
      },
      {
          .name = "ScatterReduce",
          .doc = "SegmentReduce into a copy of base. A row that gets no message keeps its value; "
                 "with include_self it also takes part in its own reduction.",
          .types = SegmentTypes::codes(),
          .inputs = {{"base"}, ids, {"data"}, indices, weights},
          .outputs = {{"out"}},
          .attributes = IdHints::after(
              {scatter_reduction, int_attribute("include_self", int64_t{1}), negative_ids}),
          .infer_shapes = shape_of_input<0>,
          .check_attributes = [](const Attributes& attributes) { attributes.flag("include_self"); },
      },
      {
          .name = "EmbeddingBag",
          .doc =
              "Reduces the rows of table that each bag names. Bag b starts at indices[offsets[b]]"
              "; entries equal to padding_idx are skipped.",
          .types = SegmentTypes::codes(),
          .inputs = {{"table"},
                     {"indices", IndexTypes::codes()},
                     {"offsets", IndexTypes::codes()},
                     weights},
          .outputs = {{"out"}},
          .attributes = {reduction, int_attribute("include_last_offset", int64_t{0}),
                         int_attribute("padding_idx")},
          .infer_shapes = embedding_bag_shape,
          .check_attributes = check_last_offset,
      },
      {
          .name = "PaddedBag",
          .doc = "Reduces the rows of table that the last axis of indices names. A weight of 0 "
                 "masks padding in a sum.",
          .types = FloatTypes::codes(),
          .inputs = {{"table"}, {"indices", IndexTypes::codes()}, weights},
          .outputs = {{"out"}},
          .attributes = {pooling},
          .infer_shapes = padded_bag_shape,
      },
      {
          .name = "QuantizedBag",
          .doc = "EmbeddingBag, or PaddedBag if there are no offsets, on a table of 4-bit, 8-bit "
                 "or float16 rows. The output is float32.",
          .types = {DType::kUint8, DType::kInt8, DType::kFloat16},
          .inputs = {{"table"},
                     {"indices", IndexTypes::codes()},
                     {.name = "offsets", .types = IndexTypes::codes(), .optional = true},
                     {.name = "weights", .types = {DType::kFloat32}, .optional = true},
                     {.name = "scales", .types = {DType::kFloat32}, .optional = true},
                     {.name = "zero_points", .optional = true}},
          .outputs = {{"out", DType::kFloat32}},
          .attributes = {pooling, int_attribute("include_last_offset", int64_t{0}),
                         int_attribute("padding_idx"),
                         choice_attribute("format", {"plain", "uint4", "int4", "fused8", "fused4"}),
                         int_attribute("block_size", int64_t{0})},
          .infer_shapes = quantized_bag_shape,
          .check_attributes = check_last_offset,
      },
      {
          .name = "SegmentSoftmax",
          .doc = "Softmax over the rows of each segment, column by column. -inf masks a score, and "
                 "a dropped row gives 0.",
          .types = FloatTypes::codes(),
          .inputs = {{"scores"}, ids, num_segments},
          .outputs = {{"out"}},
          .attributes = IdHints::after({negative_ids}),
          .infer_shapes = shape_of_input<0>,
      },
      {
          .name = "SortSegments",
          .doc = "Sorts messages stably by segment, once for several reductions. The order names "
                 "each by its position, or by its element of indices.",
          .types = IndexTypes::codes(),
          .inputs = {{"segment_ids"}, num_segments, indices},
          .outputs = {{"sorted_ids", DType::kInt32}, {"order", DType::kInt64}},
          .attributes = IdHints::after({negative_ids}),
          .infer_shapes = sort_segments_shapes,
      },
  };
}

}  // namespace ort_ext
