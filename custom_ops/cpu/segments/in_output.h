// The strategy for a modest number of narrow, unsorted messages and a mostly empty output. Grouping
// them would cost more than adding each straight to its row.
#pragma once

#include "cpu/segments/indices.h"

ORT_EXT_BEGIN_ISA

bool suits_output(const SegmentPlan& plan);

void reduce_in_output(Context& context, const SegmentPlan& plan, void* out);

ORT_EXT_END_ISA
