// Narrow or few messages need no grouping: integer atomics take each straight to its output's
// total. Their result does not depend on their order, so it is as repeatable as the engine's.
#pragma once

#include "cuda/stream.h"
#include "ops/segments.h"

namespace ort_ext::cuda {

// Whether that many passes of atomics are possible, and likely to beat the engine.
bool suits_tally(const SegmentPlan& plan, int passes);

// Both are false, with `out` untouched, for a bad id or index, and for a sum of floats that are not
// finite or lie too far apart for a fixed point.
//
// A CUDA graph cannot choose by that answer. There the engine runs first, and a tally that succeeds
// then replaces its result, so that the bits are those of a run outside the graph.
bool try_tallied_reduction(Stream& stream, const SegmentPlan& plan, void* out);
bool try_tallied_softmax(Stream& stream, const SegmentPlan& plan, void* out);

}  // namespace ort_ext::cuda
