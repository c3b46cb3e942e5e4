#pragma once

#include "cpu/vector.h"
#include "ops/segments.h"

ORT_EXT_BEGIN_ISA

// Makes the node's output by the quickest strategy.
void reduce_segments(Context& context, SegmentPlan plan);

ORT_EXT_END_ISA
