// The strategy for unsorted ids where tables would be too large, and grouping the messages would
// cost more than adding each straight to its row. Each thread owns a range of the rows, and picks
// its messages from all.
#pragma once

#include "cpu/segments/indices.h"

ORT_EXT_BEGIN_ISA

void reduce_in_output(Context& context, const SegmentPlan& plan, void* out);

ORT_EXT_END_ISA
