// Neighbours and FarthestPoints: searches among the points of each cloud in a batch.
#pragma once

#include "core/context.h"

namespace ort_ext {

std::vector<Schema> neighbour_schemas();

using PointTypes = Types<float, double>;

// The rows of one cloud among the points, and those of its queries or its samples.
struct CloudRange {
  int64_t first_point, end_point;
  int64_t first_query, end_query;
};

struct NeighbourPlan {
  const Tensor &points, &queries;  // The same tensor if no queries are given.
  int64_t dimensions, k;
  double squared_radius;  // Already rounded to the points' type.
  bool excludes_self;
};

NeighbourPlan plan_neighbours(const Context& context);

// These two read the batch vectors, of which they need copies in host memory. The first covers all
// queries in order, and the second all samples.
std::vector<CloudRange> clouds_to_search(const NeighbourPlan& plan, IndexArray point_batch,
                                         IndexArray query_batch);
std::vector<CloudRange> clouds_to_sample(const Context& context, IndexArray batch);

void check_sampling(const Context& context);

}  // namespace ort_ext
