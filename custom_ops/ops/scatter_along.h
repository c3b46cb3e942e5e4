// ScatterAlong: a scatter along any axis, seen as [outer, positions, inner].
#pragma once

#include "ops/segments.h"

namespace ort_ext {

Schema scatter_along_schema();

struct AlongPlan {
  int64_t outer, positions, updates, inner;
  IndexArray index;
  bool is_full;   // Whether the index has an element for each of the updates', or is one vector.
  bool replaces;  // Otherwise it reduces.
  NegativeIds negative_ids;

  // Negative if the index is bad.
  ORT_EXT_HOST_DEVICE int64_t position_at(int64_t at) const {
    return Segments{positions, {}, negative_ids}.segment_for(index[at]);
  }

  // The same work as a reduction of rows of `width`, which is `inner` or 1, by flattened `ids`.
  SegmentPlan as_segments(const Context& context, int64_t width, IndexArray ids) const;
};

AlongPlan plan_scatter_along(const Context& context);

// Finds the first bad element and throws. The index must be in host memory.
[[noreturn]] void fail_on_bad_position(const AlongPlan& plan, int64_t count);

}  // namespace ort_ext
