// The finite points of one cloud, in blocks that vectors can read, under a tree of boxes.
#pragma once

#include <atomic>
#include <cmath>
#include <new>

#include "cpu/memory.h"
#include "ops/kd_tree.h"
#include "ops/neighbours.h"

ORT_EXT_BEGIN_ISA

template <class N>
bool is_finite(const N* point, int64_t dimensions) {
  N zero = 0;
  for (int64_t axis = 0; axis < dimensions; ++axis) zero += point[axis] * 0;
  return zero == 0;
}

// A task must not throw, and these allocate.
template <class Task>
void parallel_for_allocating(Context& context, int64_t size, int64_t grain, Task task) {
  std::atomic<bool> failed = false;
  context.parallel_for_ranges(size, grain, [&](int64_t begin, int64_t end) {
    try {
      if (!failed) task(begin, end);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) fail("could not get memory for the search");
}

template <class N>
struct Cloud {
  using V = VectorOf<N>;
  using Row = hwy::MakeSigned<N>;
  static constexpr int kBlock = 16, kVectors = kBlock / V::kLanes;
  // With more dimensions a tree rules out too little. With fewer points it saves too little.
  static constexpr int64_t kMostTreeDimensions = 8, kFewestTreePoints = 400, kLeafSize = 48;

  struct Node {
    int32_t first_block, end_block, second_child;
    int32_t lowest_row;
  };

  int64_t dimensions = 0;
  std::vector<Node> nodes;
  std::vector<N> boxes;        // Each node's lowest and highest coordinate along each axis.
  std::vector<N> coordinates;  // Block by block, and then axis by axis. Unused places hold NaN.
  std::vector<Row> rows;       // Those hold -1.

  Cloud() = default;
  Cloud(const N* points, int64_t dimensions, const CloudRange& range) : dimensions(dimensions) {
    std::vector<int32_t> own;
    own.reserve(range.end_point - range.first_point);
    for (int64_t row = range.first_point; row < range.end_point; ++row) {
      if (is_finite(points + row * dimensions, dimensions))
        own.push_back(static_cast<int32_t>(row));
    }
    // For a few queries, reading every point takes less time than building a tree.
    const bool pays = dimensions <= kMostTreeDimensions && std::ssize(own) >= kFewestTreePoints &&
                      range.end_query - range.first_query >= kFewestTreePoints / 4;
    lay_out(points, own,
            pays ? build_kd_tree(points, dimensions, own, kLeafSize)
                 : std::vector{KdNode{0, static_cast<int32_t>(own.size()), 0}});
  }

  bool has_tree() const { return nodes.size() > 1; }

  // The squared distances from each query to the points of a block.
  template <int kQueries>
  HWY_INLINE void measure(const N* const* queries, int64_t block,
                          V (&to)[kQueries][kVectors]) const {
    const N* at = coordinates.data() + block * dimensions * kBlock;
    for (auto& totals : to) {
      for (V& total : totals) total = V(0);
    }
    for (int64_t axis = 0, end = dimensions; axis < end; ++axis, at += kBlock) {
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const V gap = load<V>(at + v * V::kLanes) - V(queries[q][axis]);
          to[q][v] = mul_add(gap, gap, to[q][v]);
        }
      }
    }
  }

  // It is rounded as `measure` is, and so never exceeds the distance to a point of the node.
  HWY_INLINE N distance_to_box(const N* query, int64_t node) const {
    using One = VectorOf<N, 1>;
    const N* box = boxes.data() + 2 * node * dimensions;
    One total(0);
    for (int64_t axis = 0; axis < dimensions; ++axis, box += 2) {
      const One x(query[axis]), gap = at_most(at_least(x, One(box[0])), One(box[1])) - x;
      total = mul_add(gap, gap, total);
    }
    return total.lane0();
  }

 private:
  void lay_out(const N* points, const std::vector<int32_t>& own, const std::vector<KdNode>& tree) {
    int32_t blocks = 0;
    nodes.reserve(tree.size());
    for (const KdNode& node : tree) {
      const int32_t count =
          node.second_child ? 0 : static_cast<int32_t>(divide_up(node.end - node.begin, kBlock));
      nodes.push_back({blocks, blocks + count, node.second_child, INT32_MAX});
      blocks += count;
    }
    coordinates.assign(int64_t{blocks} * kBlock * dimensions, NAN);
    rows.assign(int64_t{blocks} * kBlock, -1);
    boxes.resize(has_tree() ? 2 * nodes.size() * dimensions : 0);
    for (int64_t index = std::ssize(nodes) - 1; index >= 0; --index) {
      Node& node = nodes[index];
      const auto enclose = [&](const N* lows, const N* highs, int64_t stride, bool is_first) {
        for (int64_t axis = 0; has_tree() && axis < dimensions; ++axis) {
          N* box = boxes.data() + 2 * (index * dimensions + axis);
          box[0] = is_first ? lows[axis * stride] : std::min(box[0], lows[axis * stride]);
          box[1] = is_first ? highs[axis * stride] : std::max(box[1], highs[axis * stride]);
        }
      };
      for (int64_t i = 0; !node.second_child && i < tree[index].end - tree[index].begin; ++i) {
        const int32_t row = own[tree[index].begin + i];
        const N* point = points + row * dimensions;
        N* place =
            coordinates.data() + (node.first_block + i / kBlock) * dimensions * kBlock + i % kBlock;
        for (int64_t axis = 0; axis < dimensions; ++axis) place[axis * kBlock] = point[axis];
        rows[int64_t{node.first_block} * kBlock + i] = row;
        node.lowest_row = std::min(node.lowest_row, row);
        enclose(point, point, 1, i == 0);
      }
      if (!node.second_child) continue;
      for (const int64_t child : {index + 1, int64_t{node.second_child}}) {
        const N* box = boxes.data() + 2 * child * dimensions;
        enclose(box, box + 1, 2, child == index + 1);
        node.lowest_row = std::min(node.lowest_row, nodes[child].lowest_row);
      }
    }
  }
};

ORT_EXT_END_ISA
