// The strategy for unsorted ids and a large output. The messages are grouped into buckets of
// neighbouring segments, and each bucket is scattered into a table that fits the nearest caches.
#pragma once

#include "cpu/segments/indices.h"

ORT_EXT_BEGIN_ISA

bool suits_buckets(const SegmentPlan& plan);

void reduce_by_buckets(Context& context, const SegmentPlan& plan, void* out);

ORT_EXT_END_ISA
