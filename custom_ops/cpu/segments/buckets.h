// Half a sort: the messages grouped by ranges of segments, in one pass that stays in the cache.
#pragma once

#include "cpu/segments/indices.h"

ORT_EXT_BEGIN_ISA

class Buckets {
 public:
  static constexpr int64_t kMaxCount = 4096;

  // A bucket holds 2^shift segments. Throws for a bad id or index.
  Buckets(Context& context, const SegmentPlan& plan, int shift);

  int64_t count() const { return count_; }

  // How many messages the buckets before this one hold.
  int64_t start(int64_t bucket) const { return starts(parts_)[bucket]; }

  // Writes the bucket's keys, sorted stably by segment.
  void sort(int64_t bucket, Key* to) const;

 private:
  // Each part of the messages is grouped on its own, so threads share no counters and no lines.
  int64_t* starts(int64_t part) const { return starts_ + part * (count_ + 1); }
  std::span<const Key> piece(int64_t bucket, int64_t part) const {
    return {keys_ + starts(part)[bucket], keys_ + starts(part)[bucket + 1]};
  }
  bool group_part(const SegmentPlan& plan, int64_t part);

  int shift_;
  int64_t count_, parts_;
  Key* keys_;
  int64_t* starts_;
};

ORT_EXT_END_ISA
