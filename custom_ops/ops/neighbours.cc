#include "ops/neighbours.h"

#include <cmath>

namespace ort_ext {
namespace {

// A point's row fits an int32.
constexpr int64_t kMaxPoints = INT32_MAX, kMaxDimensions = 1 << 16;

void check_points(const Tensor& points, const Tensor& batch) {
  require_rank(points, 2);
  if (points.shape[0] > kMaxPoints || points.shape[1] < 1 || points.shape[1] > kMaxDimensions) {
    fail(points.name, " has shape ", points.shape, ", but must have at most ", kMaxPoints,
         " rows, and from 1 to ", kMaxDimensions, " columns");
  }
  if (batch && batch.shape != Shape{points.shape[0]}) {
    fail(batch.name, " has shape ", batch.shape, ", but must have shape ", Shape{points.shape[0]});
  }
}

double number_in(const Tensor& scalar) {
  return scalar.type == DType::kFloat32 ? *scalar.as<float>() : *scalar.as<double>();
}

double rounded_like(const Tensor& points, double number) {
  return points.type == DType::kFloat32 ? static_cast<float>(number) : number;
}

void require_sorted(std::string_view name, IndexArray batch, int64_t count) {
  for (int64_t i = 1; batch && i < count; ++i) {
    if (batch[i] >= batch[i - 1]) continue;
    fail(name, "[", i, "] is ", batch[i], " after ", batch[i - 1], ", but a batch must be sorted");
  }
}

// Without a batch, all rows are in cloud 0.
int64_t cloud_at(IndexArray batch, int64_t row) { return batch ? batch[row] : 0; }

int64_t end_of_cloud(IndexArray batch, int64_t row, int64_t count, int64_t cloud) {
  if (!batch) return cloud == 0 ? count : row;
  while (row < count && batch[row] == cloud) ++row;
  return row;
}

StaticShapes two_vectors(std::span<const StaticInput>, const Attributes&) {
  return {Shape{kUnknownSize}, Shape{kUnknownSize}};
}

}  // namespace

std::vector<Schema> neighbour_schemas() {
  const auto ids = [](std::string_view name) { return Input{name, IndexTypes::codes(), true}; };
  const auto number = [](std::string_view name) { return Input{name, {}, true, true}; };
  return {
      {
          .name = "Neighbours",
          .doc = "For each query, the k nearest points of its cloud that lie within the radius, "
                 "nearest first. "
                 "Without queries, the points are the queries.",
          .types = PointTypes::codes(),
          .inputs = {{"points"},
                     ids("point_batch"),
                     number("radius"),
                     {.name = "queries", .optional = true},
                     ids("query_batch")},
          .outputs = {{"query_ids", DType::kInt64}, {"point_ids", DType::kInt64}},
          .attributes = {required(int_attribute("k")), int_attribute("exclude_self", int64_t{0})},
          .infer_shapes = two_vectors,
          .check_attributes =
              [](const Attributes& attributes) {
                attributes.flag("exclude_self");
                if (attributes.integer("k") < 0)
                  fail("k is ", attributes.integer("k"), ", but must be 0 or more");
              },
      },
      {
          .name = "FarthestPoints",
          .doc = "Samples each cloud: its first point, and then always the one that is farthest "
                 "from those taken.",
          .types = PointTypes::codes(),
          .inputs = {{"points"}, ids("batch"), number("ratio")},
          .outputs = {{"point_ids", DType::kInt64}},
          .attributes = {int_attribute("count")},
          .infer_shapes = [](std::span<const StaticInput>, const Attributes&) -> StaticShapes {
            return {Shape{kUnknownSize}};
          },
      },
  };
}

NeighbourPlan plan_neighbours(const Context& context) {
  const Tensor &points = context.input(0), &radius = context.input(2), &queries = context.input(3);
  const bool excludes_self = context.attributes().flag("exclude_self");
  check_points(points, context.input(1));
  if (queries) {
    check_points(queries, context.input(4));
    if (queries.shape[1] != points.shape[1]) {
      fail("queries has shape ", queries.shape, ", but must have ", points.shape[1],
           " columns like points");
    }
    if (excludes_self) fail("exclude_self is 1, but that needs the points as their own queries");
  } else if (context.input(4)) {
    fail("query_batch is given, but queries is not");
  }
  const double reach = radius ? number_in(radius) : INFINITY;
  if (!(reach >= 0)) fail("radius is ", reach, ", but must be 0 or more");
  return {points,
          queries ? queries : points,
          points.shape[1],
          std::min(context.attributes().integer("k"), points.shape[0]),
          rounded_like(points, reach * reach),
          excludes_self};
}

std::vector<CloudRange> clouds_to_search(const NeighbourPlan& plan, IndexArray point_batch,
                                         IndexArray query_batch) {
  const int64_t points = plan.points.shape[0], queries = plan.queries.shape[0];
  require_sorted("point_batch", point_batch, points);
  require_sorted("query_batch", query_batch, queries);
  if (&plan.queries == &plan.points) query_batch = point_batch;
  std::vector<CloudRange> clouds;
  for (int64_t point = 0, query = 0; query < queries;) {
    const int64_t cloud = cloud_at(query_batch, query);
    while (point < points && cloud_at(point_batch, point) < cloud) ++point;
    clouds.push_back({point, end_of_cloud(point_batch, point, points, cloud), query,
                      end_of_cloud(query_batch, query, queries, cloud)});
    point = clouds.back().end_point, query = clouds.back().end_query;
  }
  return clouds;
}

void check_sampling(const Context& context) {
  const Tensor& ratio = context.input(2);
  check_points(context.input(0), context.input(1));
  if (!!ratio == context.attributes().has("count"))
    fail("give either the input ratio or the attribute count");
  if (ratio && !(number_in(ratio) >= 0 && number_in(ratio) <= 1)) {
    fail("ratio is ", number_in(ratio), ", but must be in [0, 1]");
  }
  if (!ratio && context.attributes().integer("count") < 0) {
    fail("count is ", context.attributes().integer("count"), ", but must be 0 or more");
  }
}

std::vector<CloudRange> clouds_to_sample(const Context& context, IndexArray batch) {
  const Tensor &points = context.input(0), &ratio = context.input(2);
  require_sorted("batch", batch, points.shape[0]);
  std::vector<CloudRange> clouds;
  for (int64_t first = 0, taken = 0; first < points.shape[0];) {
    const int64_t size =
        end_of_cloud(batch, first, points.shape[0], cloud_at(batch, first)) - first;
    const int64_t wanted = ratio ? static_cast<int64_t>(std::ceil(rounded_like(
                                       points, rounded_like(points, size) * number_in(ratio))))
                                 : context.attributes().integer("count");
    clouds.push_back({first, first + size, taken, taken + std::min(wanted, size)});
    first += size, taken = clouds.back().end_query;
  }
  return clouds;
}

}  // namespace ort_ext
