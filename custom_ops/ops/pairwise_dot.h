#pragma once

#include "core/context.h"

namespace ort_ext {

Schema pairwise_dot_schema();

// With more, a matrix product is as quick.
inline constexpr int kMaxFeatures = 64;

// Which products of a sample are kept, and where.
struct Pairs {
  enum class Part { kAll, kLower, kUpper };

  Part part;
  bool diagonal;
  int features;

  // The length of a triangle's longest row.
  ORT_EXT_HOST_DEVICE int side() const { return features - !diagonal; }
  ORT_EXT_HOST_DEVICE int count() const {
    return part == Part::kAll ? features * features : side() * (side() + 1) / 2;
  }

  // Negative if row i, column j is not kept.
  ORT_EXT_HOST_DEVICE int position(int i, int j) const {
    if (part == Part::kAll) return i * features + j;
    const int gap = !diagonal;
    if (part == Part::kLower) return j + gap <= i ? (i - gap) * (i - gap + 1) / 2 + j : -1;
    return i + gap <= j ? i * side() - i * (i + 1) / 2 + j - gap : -1;
  }
};

struct Feature {
  const void* data;  // Of sample 0.
  int64_t stride;    // From one sample to the next, in elements.

  template <class T>
  ORT_EXT_HOST_DEVICE const T* row(int64_t sample) const {
    return static_cast<const T*>(data) + sample * stride;
  }
};

struct PairwiseDotPlan {
  int64_t samples, width;
  Pairs pairs;
  Feature features[kMaxFeatures];

  Shape output_shape() const;
};

PairwiseDotPlan plan_pairwise_dot(const Context& context);

}  // namespace ort_ext
