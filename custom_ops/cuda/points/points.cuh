// Rows of coordinates, and the distances between them.
#pragma once

#include "cuda/indexing.cuh"

namespace ort_ext::cuda {

template <class N>
struct Points {
  explicit Points(const Tensor& tensor)
      : data(tensor.as<N>()), count(tensor.shape[0]), dimensions(tensor.shape[1]) {}

  ORT_EXT_DEVICE const N* operator[](int64_t row) const { return data + row * dimensions; }

  ORT_EXT_DEVICE bool is_finite(int64_t row) const {
    bool all = true;
    for (int64_t axis = 0; axis < dimensions; ++axis)
      all &= (*this)[row][axis] - (*this)[row][axis] == 0;
    return all;
  }

  // Squared. A point is a box too, so that no point is nearer than its box, even by rounding.
  ORT_EXT_DEVICE N distance_to_box(const N* point, const N* low, const N* high) const {
    N total = 0;
    for (int64_t axis = 0; axis < dimensions; ++axis) {
      const N gap = point[axis] - (point[axis] > high[axis]   ? high[axis]
                                   : point[axis] >= low[axis] ? point[axis]
                                                              : low[axis]);
      total = std::fma(gap, gap, total);
    }
    return total;
  }
  ORT_EXT_DEVICE N distance(const N* point, int64_t row) const {
    return distance_to_box(point, (*this)[row], (*this)[row]);
  }

  const N* data;
  int64_t count, dimensions;
};

// Of two at one distance, the lower row is the nearer.
template <class N>
struct Candidate {
  N distance;
  int32_t row;

  ORT_EXT_DEVICE bool operator<(const Candidate& other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

}  // namespace ort_ext::cuda
