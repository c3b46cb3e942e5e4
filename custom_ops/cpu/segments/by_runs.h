// The strategy for messages that are in order of segment: each task owns its output rows.
#pragma once

#include "cpu/segments/order.h"

ORT_EXT_BEGIN_ISA

// Messages for each task. It depends on the input alone, so the bits of a result do too.
int64_t run_task_size(const Order& order, int64_t width);

// False if the order proves wrong or an index is bad; the output is then unfinished.
bool reduce_by_runs(Context& context, const SegmentPlan& plan, const Order& order, void* out);

ORT_EXT_END_ISA
