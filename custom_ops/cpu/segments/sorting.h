// Puts the messages in order of segment.
#pragma once

#include "cpu/segments/indices.h"

ORT_EXT_BEGIN_ISA

// All keys, sorted stably by segment. The span leaves out the dropped messages, which follow it.
// Throws for a bad id or index.
std::span<const Key> sort_messages(Context& context, const SegmentPlan& plan);

ORT_EXT_END_ISA
