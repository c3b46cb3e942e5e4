#include "ops/repeat_indices.h"

namespace ort_ext {

Schema repeat_indices_schema() {
  return {
      .name = "RepeatIndices",
      .doc =
          "Lists each index i of the vector counts[i] times, in order. That turns the lengths of "
          "ragged rows into segment ids.",
      .types = IndexTypes::codes(),
      .inputs = {{"counts"}},
      .outputs = {{"indices", DType::kInt64}},
      .infer_shapes = [](std::span<const StaticInput>, const Attributes&) -> StaticShapes {
        return {Shape{kUnknownSize}};
      },
  };
}

int64_t total_of_counts(IndexArray counts, int64_t size) {
  int64_t total = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (counts[i] < 0) fail("counts[", i, "] is ", counts[i], ", but must be 0 or more");
    if (counts[i] > kMaxMessages - total) {
      fail("counts[", i, "] is ", counts[i], ", but all may add up to at most 2^", kPositionBits);
    }
    total += counts[i];
  }
  return total;
}

}  // namespace ort_ext
