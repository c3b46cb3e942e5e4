#include "cpu/segments/buckets.h"

#include <numeric>

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kPartMessages = 4 << 10, kMaxParts = 64;

int64_t choose_parts(int64_t messages, int64_t buckets) {
  constexpr int64_t kKeysPerVisit = 256;  // Reading a bucket visits every part.
  const int64_t parts = std::min(messages / kPartMessages,
                                 std::max<int64_t>(messages / (buckets * kKeysPerVisit), 4));
  return std::bit_floor<uint64_t>(std::clamp<int64_t>(parts, 1, kMaxParts));
}

}  // namespace

Buckets::Buckets(Context& context, const SegmentPlan& plan, int shift)
    : shift_(shift),
      count_((plan.segments.count >> shift) + 1),  // Dropped messages are segment `count`.
      parts_(choose_parts(plan.messages.count, count_)),
      keys_(context.scratch<Key>(plan.messages.count)),
      starts_(context.scratch<int64_t>((parts_ + 1) * (count_ + 1))) {
  run_checked(context, plan, parts_, [&](int64_t part) { return group_part(plan, part); });
  int64_t* totals = starts(parts_);
  std::fill_n(totals, count_ + 1, 0);
  for (int64_t part = 0; part < parts_; ++part) {
    const int64_t *own = starts(part), first = own[0], buckets = count_;
    for (int64_t bucket = 0; bucket <= buckets; ++bucket) totals[bucket] += own[bucket] - first;
  }
}

bool Buckets::group_part(const SegmentPlan& plan, int64_t part) {
  const int64_t total = plan.messages.count;
  const int64_t begin = total * part / parts_, end = total * (part + 1) / parts_;
  int64_t next[kMaxCount + 1];
  std::fill_n(next, count_ + 1, 0);
  for (int64_t at = begin; at < end; at += kBlock) {
    const int count = block_size(at, end);
    IndexBlock ids;
    ids.read(plan.segments, at, total, count);
    if (!ids.check()) return false;
    count_digits({ids.values, ids.values + count}, {shift_}, next,
                 plan.segments.ids.address_of(at + count));
  }
  std::exclusive_scan(next, next + count_ + 1, next, begin);
  std::copy_n(next, count_ + 1, starts(part));

  const IndexArray to_fetch = plan.messages.indices ? plan.messages.indices : plan.segments.ids;
  for (int64_t at = begin; at < end; at += kBlock) {
    const int count = block_size(at, end);
    alignas(kCacheLine) Key keys[kBlock];
    if (!read_keys(plan, at, count, keys)) return false;
    distribute({keys, keys + count}, {kPositionBits + shift_}, next, keys_,
               to_fetch.address_of(at + count));
  }
  return true;
}

void Buckets::sort(int64_t bucket, Key* to) const {
  const int64_t segments = int64_t{1} << shift_;
  const Digit digit = {kPositionBits, static_cast<uint64_t>(segments - 1)};
  int64_t next[1 << kMaxDigitBits];
  std::fill_n(next, segments, 0);
  const Key* place = to;
  for (int64_t part = 0; part < parts_; ++part) {
    const std::span<const Key> keys = piece(bucket, part);
    count_digits(words_of(keys), digit, next, place);
    place += keys.size();
  }
  std::exclusive_scan(next, next + segments, next, int64_t{0});
  for (int64_t part = 0; part < parts_; ++part) {
    const std::span<const Key> keys = piece(bucket, part);
    distribute(keys, digit, next, to, keys.data() + keys.size());  // The next bucket's follow.
  }
}

ORT_EXT_END_ISA
