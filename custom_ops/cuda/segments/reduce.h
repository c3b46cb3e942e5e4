#pragma once

#include "cuda/stream.h"
#include "ops/segments.h"

namespace ort_ext::cuda {

// Checks the plan's ids, and writes output 0.
void reduce_segments(Context& context, Stream& stream, SegmentPlan plan);

}  // namespace ort_ext::cuda
