#include "ops/kd_tree.h"

#include <cmath>
#include <nanoflann.hpp>

namespace ort_ext {
namespace {

// nanoflann cuts a box in the middle, and recurses. Far from the others a coordinate gives way to
// its logarithm, so that outliers cannot make the tree deep. The order of coordinates stays.
struct Coordinates {
  std::vector<float> values;
  size_t count, dimensions;

  size_t kdtree_get_point_count() const { return count; }
  float kdtree_get_pt(size_t point, size_t axis) const { return values[point * dimensions + axis]; }
  bool kdtree_get_bbox(auto&) const { return false; }
};

template <class N>
Coordinates tamed(const N* points, size_t dimensions, const std::vector<int32_t>& rows) {
  constexpr size_t kSamples = 63;
  constexpr double kReach = 1024;
  Coordinates result = {std::vector<float>(rows.size() * dimensions), rows.size(), dimensions};
  std::vector<double> centres(dimensions), sample(kSamples);
  double spread = 0;
  for (size_t axis = 0; axis < dimensions; ++axis) {
    for (size_t i = 0; i < kSamples; ++i)
      sample[i] = points[rows[i * rows.size() / kSamples] * dimensions + axis] / 2;
    std::ranges::sort(sample);
    centres[axis] = sample[kSamples / 2], spread = std::max(spread, sample.back() - sample.front());
  }
  const double scale = std::min(1 / (spread > 0 ? spread : 1), 1e300);
  for (size_t at = 0; const int32_t row : rows) {
    for (size_t axis = 0; axis < dimensions; ++axis) {
      const double x =
          std::clamp((points[row * dimensions + axis] / 2 - centres[axis]) * scale, -1e300, 1e300);
      const double near = x + 1 - 1;  // Drops the digits that would tell a tiny cluster apart.
      result.values[at++] = static_cast<float>(
          std::abs(x) < kReach ? near : std::copysign(kReach + std::log(std::abs(x)), x));
    }
  }
  return result;
}

void append(const auto* node, std::vector<KdNode>& nodes) {
  const size_t own = nodes.size();
  if (!node->child1) {
    return nodes.push_back({static_cast<int32_t>(node->node_type.lr.left),
                            static_cast<int32_t>(node->node_type.lr.right), 0});
  }
  nodes.emplace_back();
  append(node->child1, nodes);
  const auto second = static_cast<int32_t>(nodes.size());
  append(node->child2, nodes);
  nodes[own] = {nodes[own + 1].begin, nodes[second].end, second};
}

template <int kDimensions>
std::vector<KdNode> build(const Coordinates& coordinates, std::vector<int32_t>& rows,
                          int leaf_size) {
  using Metric = nanoflann::L2_Simple_Adaptor<float, Coordinates>;
  const nanoflann::KDTreeSingleIndexAdaptor<Metric, Coordinates, kDimensions> tree(
      static_cast<int>(coordinates.dimensions), coordinates, {static_cast<size_t>(leaf_size)});
  const std::vector<int32_t> given = rows;
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = given[tree.vAcc_[i]];
  std::vector<KdNode> nodes;
  append(tree.root_node_, nodes);
  return nodes;
}

}  // namespace

template <class N>
std::vector<KdNode> build_kd_tree(const N* points, int64_t dimensions, std::vector<int32_t>& rows,
                                  int leaf_size) {
  return (dimensions == 3 ? build<3> : build<-1>)(tamed(points, dimensions, rows), rows, leaf_size);
}

template std::vector<KdNode> build_kd_tree(const float*, int64_t, std::vector<int32_t>&, int);
template std::vector<KdNode> build_kd_tree(const double*, int64_t, std::vector<int32_t>&, int);

}  // namespace ort_ext
