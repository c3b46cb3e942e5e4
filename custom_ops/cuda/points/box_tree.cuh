// A binary tree of boxes over the points, in the order of their clouds and then of a Z curve.
//
// The curve runs through the ranks of the first three coordinates, so that neither outliers nor
// clusters spoil it. Node 1 is the root, and the children of node i are 2i and 2i + 1.
#pragma once

#include "cuda/points/points.cuh"
#include "cuda/sort.h"

namespace ort_ext::cuda {

inline constexpr int kLeafBits = 3, kCurveBits = 30;

template <class N>
struct BoxTree {
  Points<N> points;
  int depth;
  const uint64_t* entries = nullptr;
  N* boxes = nullptr;  // For each node, the low corner and then the high one.
  int32_t* lowest_rows = nullptr;

  ORT_EXT_DEVICE int32_t row_at(int64_t place) const {
    return static_cast<int32_t>(Entry::position(entries[place]));
  }
  ORT_EXT_DEVICE N* low(int64_t node) const { return boxes + 2 * node * points.dimensions; }
  ORT_EXT_DEVICE N* high(int64_t node) const { return low(node) + points.dimensions; }

  // Those of `cloud`'s places that lie under a node.
  ORT_EXT_DEVICE Span places(int64_t node, int level, Span cloud) const {
    const int bits = depth - level + kLeafBits;
    const int64_t first = (node - (int64_t{1} << level)) << bits;
    return {at_least(first, cloud.begin), at_most(first + (int64_t{1} << bits), cloud.end)};
  }

  // No point of the cloud under that node is nearer than this.
  ORT_EXT_DEVICE Candidate<N> bound(const N* query, int64_t node, int level, Span cloud) const {
    if (!places(node, level, cloud).has(0)) return {kInfinity<N>, INT32_MAX};
    return {points.distance_to_box(query, low(node), high(node)), lowest_rows[node]};
  }

  // Offers every point that is nearer than `limit`, which `offer` may lower. Near boxes go first.
  template <class Offer>
  ORT_EXT_DEVICE void search(const N* query, Span cloud, const Candidate<N>& limit,
                             Offer offer) const {
    int64_t node = 1;
    unsigned waiting = 0;  // A bit for each level above: whether a sibling is still to be visited.
    for (int level = 0;;) {
      if (bound(query, node, level, cloud) < limit) {
        if (level < depth) {
          node *= 2, ++level, waiting = 2 * waiting + 1;
          node += bound(query, node + 1, level, cloud) < bound(query, node, level, cloud);
          continue;
        }
        for (Span leaf = places(node, level, cloud); leaf.has(0); leaf.skip(1)) {
          const Candidate<N> point = {points.distance(query, row_at(leaf[0])), row_at(leaf[0])};
          if (point < limit) offer(point);
        }
      }
      if (!waiting) return;
      while (waiting % 2 == 0) node /= 2, --level, waiting /= 2;
      node ^= 1, --waiting;
    }
  }
};

// The rows of a cloud. Without a batch, all are in cloud 0.
ORT_EXT_DEVICE Span rows_of_cloud(IndexArray batch, int64_t count, int64_t cloud) {
  if (!batch) return {0, cloud == 0 ? count : 0};
  return {first_where(0, count, [&](int64_t row) { return batch[row] >= cloud; }),
          first_where(0, count, [&](int64_t row) { return batch[row] > cloud; })};
}

template <class N>
__global__ void label_by_coordinate(Points<N> points, int axis, uint64_t* entries) {
  if (thread_index() >= points.count) return;
  const auto bits = scalar::same_bits<uint32_t>(static_cast<float>(points[thread_index()][axis]));
  entries[thread_index()] =
      Entry::make((bits >> 31 ? ~bits : bits | 1u << 31) >> 1, thread_index());
}

// Weaves each point's rank along an axis into its place on the curve.
static __global__ void add_to_curve(const uint64_t* ranked, Divisor count, int axis, int axes,
                                    uint64_t* entries) {
  if (thread_index() >= count.value()) return;
  const int64_t row = Entry::position(ranked[thread_index()]),
                rank = count.quotient(thread_index() << kCurveBits / axes);
  uint64_t label = axis == 0 ? 0 : Entry::label(entries[row]);
  for (int bit = 0; bit < kCurveBits / axes; ++bit)
    label |= (rank >> bit & 1) << (bit * axes + axis);
  entries[row] = Entry::make(label, row);
}

static __global__ void label_by_cloud(IndexArray batch, int64_t count, uint64_t* entries) {
  if (thread_index() >= count) return;
  const int64_t row = Entry::position(entries[thread_index()]);
  entries[thread_index()] = Entry::make(rows_of_cloud(batch, count, batch[row]).begin, row);
}

// A node without a finite point gets a box that is infinitely far from everything.
template <class N>
__global__ void fit_boxes(BoxTree<N> tree, int level) {
  const int64_t node = (int64_t{1} << level) + thread_index(), dimensions = tree.points.dimensions;
  if (node >= int64_t{2} << level) return;
  N *low = tree.low(node), *high = tree.high(node);
  for (int64_t axis = 0; axis < dimensions; ++axis)
    low[axis] = kInfinity<N>, high[axis] = -kInfinity<N>;
  int32_t lowest_row = INT32_MAX;
  const auto enclose = [&](const N* from, const N* to, int32_t row) {
    for (int64_t axis = 0; axis < dimensions; ++axis) {
      low[axis] = at_most(low[axis], from[axis]), high[axis] = at_least(high[axis], to[axis]);
    }
    lowest_row = at_most(lowest_row, row);
  };
  if (level < tree.depth) {
    for (int64_t child = 2 * node; child <= 2 * node + 1; ++child)
      enclose(tree.low(child), tree.high(child), tree.lowest_rows[child]);
  } else {
    for (Span leaf = tree.places(node, level, {0, tree.points.count}); leaf.has(0); leaf.skip(1)) {
      const int32_t row = tree.row_at(leaf[0]);
      if (tree.points.is_finite(row)) enclose(tree.points[row], tree.points[row], row);
    }
  }
  tree.lowest_rows[node] = lowest_row;
}

// There must be a point, and the batch must be sorted.
template <class N>
BoxTree<N> build_box_tree(Stream& stream, Points<N> points, IndexArray batch) {
  const Grid each_point = thread_for_each(points.count);
  const int axes = static_cast<int>(std::min<int64_t>(points.dimensions, 3));
  Entries ranked(stream, points.count), entries(stream, points.count);
  for (int axis = 0; axis < axes; ++axis) {
    stream.launch(label_by_coordinate<N>, each_point, points, axis, ranked.current);
    ranked.sort(stream, Entry::kLabelBits);
    stream.launch(add_to_curve, each_point, ranked.current, Divisor(points.count), axis, axes,
                  entries.current);
  }
  entries.sort(stream, kCurveBits);
  if (batch) {
    stream.launch(label_by_cloud, each_point, batch, points.count, entries.current);
    entries.sort(stream, bits_for(points.count + 1));
  }
  BoxTree<N> tree = {points, std::max(bits_for(points.count) - kLeafBits, 0), entries.current};
  tree.boxes = stream.scratch<N>((int64_t{4} << tree.depth) * points.dimensions);
  tree.lowest_rows = stream.scratch<int32_t>(int64_t{2} << tree.depth);
  for (int level = tree.depth; level >= 0; --level)
    stream.launch(fit_boxes<N>, thread_for_each(int64_t{1} << level), tree, level);
  return tree;
}

}  // namespace ort_ext::cuda
