#include "cpu/segments/buckets.h"

#include <utility>

ORT_EXT_BEGIN_ISA
namespace {

int64_t choose_parts(int64_t messages, int64_t buckets) {
  constexpr int64_t kPartMessages = 4 << 10, kMaxParts = 64;
  constexpr int64_t kKeysPerVisit = 64;  // Reading a bucket visits every part.
  const int64_t parts = std::min(messages / kPartMessages,
                                 std::max<int64_t>(messages / (buckets * kKeysPerVisit), 4));
  return std::bit_floor<uint64_t>(std::clamp<int64_t>(parts, 1, kMaxParts));
}

}  // namespace

Buckets::Buckets(Context& context, const SegmentPlan& plan, int shift)
    : count_((plan.segments.count >> shift) + 1),  // Dropped messages are segment `count`.
      parts_(choose_parts(plan.messages.count, count_)),
      keys_(context.scratch<Key>(plan.messages.count)),
      starts_(context.scratch<int64_t>(parts_ * (count_ + 2))) {
  std::atomic<bool> failed = false;
  context.parallel_for(parts_, [&](int64_t part) {
    if (!group_part(plan, shift, part)) failed = true;
  });
  if (failed) fail_on_bad_index(plan);
}

bool Buckets::group_part(const SegmentPlan& plan, int shift, int64_t part) {
  const int64_t begin = plan.messages.count * part / parts_;
  const int64_t end = plan.messages.count * (part + 1) / parts_;
  uint32_t next[kMaxCount];
  std::fill_n(next, count_, 0);
  for (int64_t at = begin; at < end; at += kBlock) {
    alignas(kCacheLine) int32_t segments[kBlock];
    const int count = static_cast<int>(std::min<int64_t>(kBlock, end - at));
    if (!read_segments(plan.segments, at, count, segments)) return false;
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) ++next[segments[i] >> shift];
  }

  int64_t* start = starts(part);
  start[0] = begin;
  for (int64_t bucket = 0; bucket < count_; ++bucket) {
    start[bucket + 1] = start[bucket] + next[bucket];
    next[bucket] = static_cast<uint32_t>(start[bucket]);
  }

  Key* const to = keys_;
  for (int64_t at = begin; at < end; at += kBlock) {
    alignas(kCacheLine) Key keys[kBlock];
    const int count = static_cast<int>(std::min<int64_t>(kBlock, end - at));
    if (!read_keys(plan, at, count, keys)) return false;
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      Key* place = to + next[keys[i].bits >> (kPositionBits + shift)]++;
      *place = keys[i];
      prefetch(place, kCacheLine);
    }
  }
  return true;
}

int64_t Buckets::size(int64_t bucket) const {
  int64_t size = 0;
  for (int64_t part = 0; part < parts_; ++part)
    size += starts(part)[bucket + 1] - starts(part)[bucket];
  return size;
}

std::span<const Key> Buckets::Reader::next() {
  constexpr int kFull = kBlock + Sources::kAhead;
  held_ = std::max(held_ - kBlock, 0);
  std::copy_n(keys_ + kBlock, held_, keys_);
  while (held_ < kFull && left_ > 0) {
    const int64_t* start = buckets_.starts(part_) + bucket_;
    const int64_t available = start[1] - start[0] - skip_;
    if (available <= 0) {
      skip_ = -available;
      ++part_;
      continue;
    }
    const int count = static_cast<int>(std::min({available, left_, int64_t{kFull - held_}}));
    convert(&buckets_.keys_[start[0] + skip_].bits, count, &keys_[held_].bits);
    prefetch_bytes(buckets_.keys_ + start[1], skip_ * sizeof(Key),
                   count * sizeof(Key));  // The next bucket's.
    held_ += count, skip_ += count, left_ -= count;
  }
  return {keys_, keys_ + held_};
}

ORT_EXT_END_ISA
