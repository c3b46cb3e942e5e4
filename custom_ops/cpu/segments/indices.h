// Questions about the ids, offsets or indices as a whole.
#pragma once

#include <atomic>

#include "cpu/segments/blocks.h"

ORT_EXT_BEGIN_ISA

// Settles the number of segments, or checks the offsets and settles the number of messages.
void settle_counts(Context& context, SegmentPlan& plan);

// Calls task(0) to task(count - 1) in parallel, and throws if one tells of a bad id or index.
template <class Task>
void run_checked(Context& context, const SegmentPlan& plan, int64_t count, Task task) {
  std::atomic<bool> failed = false;
  context.parallel_for(count, [&](int64_t index) {
    if (!failed && !task(index)) failed = true;
  });
  if (failed) fail_on_bad_index(plan);
}

// Likewise with use(begin, count) for each block of the messages.
template <class Use>
void for_each_block(Context& context, const SegmentPlan& plan, Use use) {
  const int64_t count = plan.messages.count;
  const int64_t size = std::max<int64_t>(16 << 10, divide_up(count, 256));
  run_checked(context, plan, divide_up(count, size), [&](int64_t task) {
    const int64_t end = std::min((task + 1) * size, count);
    for (int64_t at = task * size; at < end; at += kBlock) {
      if (!use(at, block_size(at, end))) return false;
    }
    return true;
  });
}

// For a run that has no output to compute.
void check_indices(Context& context, const SegmentPlan& plan);

// Judges by a sample, so true proves nothing.
bool looks_sorted(const SegmentPlan& plan);

// 0 where none stands out. The sample is dense enough to find one of `resolution` messages.
int64_t estimate_longest_segment(const SegmentPlan& plan, int64_t resolution);

ORT_EXT_END_ISA
