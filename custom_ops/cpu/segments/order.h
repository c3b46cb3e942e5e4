// The messages in order of segment, whether sorted ids, offsets or a sort put them so. A run is all
// the messages of one segment.
#pragma once

#include <vector>

#include "cpu/segments/blocks.h"

ORT_EXT_BEGIN_ISA

// Positions [begin, end) in the order, which may hold only segments [first_segment, end_segment).
struct Chunk {
  int64_t begin, end;
  int64_t first_segment, end_segment;
};

// Consecutive runs, ready for a kernel.
struct Block : MessageBlock {
  int length;  // How many positions it covers.
  int runs;
  bool is_cut;  // It is one run, which may go on.

  const void* upcoming_ids;  // As IndexBlock::upcoming.

  // Run r is messages [start[r], start[r + 1]).
  int32_t segment[kBlock + HWY_MAX_BYTES], start[kBlock + HWY_MAX_BYTES];

  int count(int run) const { return start[run + 1] - start[run]; }
  bool has_gaps() const { return segment[runs - 1] - segment[0] >= runs; }
};

// A task owns the output rows of its chunk, unless it is a piece of a run too long for one task.
struct Task : Chunk {
  bool is_piece;
};

class Order {
 public:
  // By the offsets, or by the ids in the hope that they are sorted. The ids are checked as they are
  // read: where they disappoint, `split` or `read` returns false, before any row is written twice.
  explicit Order(const SegmentPlan& plan)
      : plan_(plan), count_(plan.messages.count), ids_(plan.segments.ids) {}
  Order(const SegmentPlan& plan, std::span<const Key> sorted)
      : plan_(plan), count_(std::ssize(sorted)), keys_(sorted.data()), ids_{keys_, DType::kInt64} {}

  int64_t count() const { return count_; }
  Chunk run_around(int64_t position) const;

  // Covers all positions and all segments with tasks of about `size` messages.
  bool split(int64_t size, std::vector<Task>& tasks) const;

  // Reads whole runs from the start of the chunk, or the first kBlock messages of a longer one.
  bool read(const Chunk& chunk, Block& block) const;

 private:
  int64_t segment_at(int64_t position) const;
  int64_t offset(int64_t segment) const;
  bool find_runs_by_id(const Chunk& chunk, Block& block) const;
  void find_runs_by_offset(const Chunk& chunk, Block& block) const;

  const SegmentPlan& plan_;
  int64_t count_;
  const Key* keys_ = nullptr;
  IndexArray ids_;  // Or the keys.
};

ORT_EXT_END_ISA
