// Reads ids, offsets and indices of either type, and checks them on the way.
#pragma once

#include <atomic>

#include "cpu/memory.h"
#include "cpu/sort.h"
#include "ops/segments.h"

ORT_EXT_BEGIN_ISA

// Messages are handled this many at a time, which keeps their bookkeeping in the L1 cache and
// bounds a chain of float additions.
inline constexpr int kBlock = 512;

// Segments::segment_for and Messages::row_for on [begin, begin + count). False if any is bad.
bool read_segments(const Segments& segments, int64_t begin, int count, int32_t* to);
bool read_rows(const Messages& messages, int64_t begin, int count, int64_t* to);

// Settles the number of segments, or checks the offsets and settles the number of messages.
void settle_counts(Context& context, SegmentPlan& plan);

// Calls check(begin, count) for blocks of the messages, in parallel, and throws if one is false.
template <class Check>
void for_each_block(Context& context, const SegmentPlan& plan, Check check) {
  std::atomic<bool> failed = false;
  context.parallel_for_ranges(plan.messages.count, 16 << 10, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kBlock) {
      if (!check(at, static_cast<int>(std::min<int64_t>(kBlock, end - at)))) failed = true;
    }
  });
  if (failed) fail_on_bad_index(plan);
}

// For a run that has no output to compute.
void check_indices(Context& context, const SegmentPlan& plan);

// Judges by a sample, so true proves nothing.
bool looks_sorted(const SegmentPlan& plan);

// A message's key holds its segment and its position or, where nothing else is needed, its row.
inline bool keys_hold_rows(const Messages& messages) {
  return !messages.weighted && messages.rows <= kMaxMessages;
}

// False for a bad id or index.
bool read_keys(const SegmentPlan& plan, int64_t begin, int count, Key* to);

// All keys, sorted stably by segment. The span leaves out the dropped messages, which follow it.
std::span<const Key> sort_messages(Context& context, const SegmentPlan& plan);

// Where the rows and weights of a block of messages are. Past the block come the next messages, or
// zeros, for a loop to prefetch.
struct Sources {
  static constexpr int kAhead = 32;

  alignas(kCacheLine) int64_t row[kBlock + kAhead];
  alignas(kCacheLine) int64_t first_weight[kBlock + kAhead];
  bool is_contiguous;

  // Where the next block's indices and ids lie, or its ids alone. Fetching them bit by bit, between
  // rows, hides a wait that would be a fifth of the time.
  std::array<const void*, 2> upcoming;

  // Both take the first `count` messages, of those in [begin, end) or of the keys.
  bool find(const SegmentPlan& plan, int64_t begin, int64_t end, int count);  // False if bad.
  void find(const Messages& messages, std::span<const Key> keys, int count);
};

ORT_EXT_END_ISA
