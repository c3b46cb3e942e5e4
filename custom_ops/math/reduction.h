// How a segment's messages become an output row. The arithmetic is in reducers.inl.
#pragma once

#include "core/dtype.h"

namespace ort_ext {

enum class Reduction { kSum, kProd, kMin, kMax, kMean, kSqrtN };

enum class Start {
  kNothing,      // An empty segment gives 0, or 1 for a product.
  kExtreme,      // max starts from the lowest finite value, and min from the highest.
  kBase,         // The base row is one more message.
  kBaseIfEmpty,  // An empty segment gives the base row.
};

struct Finish {
  Reduction reduction = Reduction::kSum;
  Start start = Start::kNothing;

  ORT_EXT_HOST_DEVICE bool divides() const {
    return reduction == Reduction::kMean || reduction == Reduction::kSqrtN;
  }

  ORT_EXT_HOST_DEVICE bool orders() const {
    return reduction == Reduction::kMin || reduction == Reduction::kMax;
  }

  // False where the result is the same whatever count is passed, so that none need be kept.
  ORT_EXT_HOST_DEVICE bool needs_count() const {
    return divides() || start == Start::kBaseIfEmpty || (orders() && start == Start::kNothing);
  }
};

}  // namespace ort_ext
