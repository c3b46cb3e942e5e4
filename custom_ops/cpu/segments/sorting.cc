
#include "cpu/segments/sorting.h"

ORT_EXT_BEGIN_ISA

std::optional<Buckets> first_of_two_passes(Context& context, const SegmentPlan& plan) {
  const int bits = std::bit_width<uint64_t>(plan.segments.count);
  if (bits <= kMaxDigitBits || bits > 2 * kMaxDigitBits ||
      plan.messages.count < kFewestBucketedMessages ||
      plan.segments.count > 2 * plan.messages.count) {
    return std::nullopt;
  }
  return Buckets(context, plan, std::min(bits / 2 + 2, kMaxDigitBits));
}

std::span<const Key> sort_messages(Context& context, const SegmentPlan& plan) {
  const int64_t count = plan.messages.count;
  Key* keys = context.scratch<Key>(count);
  if (const std::optional<Buckets> buckets = first_of_two_passes(context, plan)) {
    context.parallel_for_ranges(buckets->count(), 1, [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) buckets->sort(i, keys + buckets->start(i));
    });
  } else {
    for_each_block(context, plan, [&](int64_t begin, int size) {
      return read_keys(plan, begin, size, keys + begin);
    });
    Key* spare = context.scratch<Key>(count);
    sort_by_group(context, keys, spare, count, plan.segments.count);
  }
  const auto is_kept = [&](Key key) { return key.group() < plan.segments.count; };
  return {keys, std::partition_point(keys, keys + count, is_kept)};
}

ORT_EXT_END_ISA
