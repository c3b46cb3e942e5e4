// Checks the ids, offsets and indices, and puts each segment's messages side by side.
#pragma once

#include "cuda/indexing.cuh"
#include "cuda/segments/verdict.h"
#include "cuda/sort.h"

namespace ort_ext::cuda {

// The label of a dropped message. It sorts last on any number of bits.
inline constexpr int64_t kDropped = kMaxSegments;

// The messages in the order of their segments, and within one in their own.
struct Order {
  Segments segments;
  const uint64_t* entries = nullptr;  // Unset if they came in that order.

  // For ids, once they have been checked.
  ORT_EXT_DEVICE int64_t segment_at(int64_t position) const {
    return entries ? Entry::label(entries[position]) : label_for(segments.ids[position]);
  }
  ORT_EXT_DEVICE int64_t label_for(int64_t id) const {
    const int64_t segment = segments.segment_for(id);
    return segment == segments.count ? +kDropped : segment;
  }

  // The messages at the next kCount positions of `span`; past its end, the first again. Loading
  // that twice is cheaper than a branch between loads.
  template <int kCount>
  ORT_EXT_DEVICE void next_messages(Span span, int64_t (&messages)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      messages[i] = span[span.has(i) ? i : 0];
    }
    if (!entries) return;
#pragma unroll
    for (int64_t& message : messages) message = Entry::position(entries[message]);
  }
};

// Group g is the positions from start(g) up to start(g + 1).
struct Groups {
  int64_t count;
  IndexArray starts;
  int64_t known_starts, end;  // Later groups start at `end`.

  ORT_EXT_DEVICE int64_t start(int64_t group) const {
    return group < known_starts ? starts[group] : end;
  }
};

class Grouping {
 public:
  enum Waiting { kAsNeeded, kWithoutWaiting };

  // Settles plan.segments.count. It waits at most once, and only to learn that or to report a bad
  // id. It may return before the check has run, so a kernel must do nothing if on_device()->bad.
  Grouping(Stream& stream, SegmentPlan& plan, Waiting waiting = kAsNeeded);

  // With `label_rows`, which needs indices, the order names rows of the data in place of messages.
  Order order(bool label_rows = false) const;
  bool needs_sort() const { return needs_sort_; }

  // A group for each segment.
  Groups segments(const Order& order) const;

  // Groups that cover every message, the dropped ones as one, and may be empty. If there are more
  // segments than messages, group p is the run that starts at position p.
  Groups runs(const Order& order) const;

  IdSummary* on_device() const { return summary_; }

  // Follows the work. Unless the constructor has waited, it throws the CPU's error if anything was
  // bad, or spoils the output if it may not wait either.
  void report(void* out, int64_t bytes) const;

 private:
  IdSummary wait_for_summary() const;
  [[noreturn]] void fail_as_on_cpu() const;

  Stream& stream_;
  const SegmentPlan& plan_;
  IdSummary* summary_;
  bool may_wait_, has_waited_ = false, needs_sort_ = false;
};

}  // namespace ort_ext::cuda
