// Puts the messages in order of segment.
#pragma once

#include <optional>

#include "cpu/segments/buckets.h"

ORT_EXT_BEGIN_ISA

// The first of two passes, if the second can stay in the nearest cache and its counters are few
// beside the keys. Buckets::sort is the second.
std::optional<Buckets> first_of_two_passes(Context& context, const SegmentPlan& plan);

// All keys, sorted stably by segment. The span leaves out the dropped messages, which follow it.
// Throws for a bad id or index.
std::span<const Key> sort_messages(Context& context, const SegmentPlan& plan);

ORT_EXT_END_ISA
