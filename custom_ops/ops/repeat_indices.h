// RepeatIndices: the segment of each element, given the length of each segment.
#pragma once

#include "ops/segments.h"

namespace ort_ext {

Schema repeat_indices_schema();

// The length of the output. It throws for a bad count, and needs the counts in host memory.
int64_t total_of_counts(IndexArray counts, int64_t size);

}  // namespace ort_ext
