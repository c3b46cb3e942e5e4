// Cuts a set of points in halves again and again, by nanoflann.
#pragma once

#include <cstdint>
#include <vector>

namespace ort_ext {

// The points from `begin` to `end` in the tree's order. A node's first child follows it.
struct KdNode {
  int32_t begin, end;
  int32_t second_child;  // 0 for a leaf.
};

// Puts `rows`, which name finite points, in the tree's order.
template <class N>
std::vector<KdNode> build_kd_tree(const N* points, int64_t dimensions, std::vector<int32_t>& rows,
                                  int leaf_size);

}  // namespace ort_ext
