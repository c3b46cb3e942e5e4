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
  std::atomic<bool> failed = false;
  context.parallel_for_ranges(plan.messages.count, kTaskIds, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end && !failed; at += kBlock) {
      if (!use(at, block_size(at, end))) failed = true;
    }
  });
  if (failed) fail_on_bad_index(plan);
}

// For a run that has no output to compute.
void check_indices(Context& context, const SegmentPlan& plan);

// Whether no flaw(i) below `count` has a bit set.
template <class Flaw>
bool is_flawless(Context& context, int64_t count, Flaw flaw) {
  std::atomic<bool> flawless = true;
  context.parallel_for_ranges(count, 4 * kTaskIds, [&](int64_t begin, int64_t end) HWY_ATTR {
    int64_t flaws = 0;
    for (int64_t i = begin; i < end; ++i) flaws |= flaw(i);
    if (flaws != 0) flawless = false;
  });
  return flawless;
}

// Whether the ids are in order, in range, and none of them negative.
bool are_sorted(Context& context, const SegmentPlan& plan);

// Judges by a sample, so true proves nothing.
bool looks_sorted(const SegmentPlan& plan);

// 0 where none stands out. The sample is dense enough to find one of `resolution` messages.
int64_t estimate_longest_segment(const SegmentPlan& plan, int64_t resolution);

ORT_EXT_END_ISA
