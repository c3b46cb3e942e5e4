
#include "cpu/segments/sorting.h"

#include "cpu/segments/buckets.h"

ORT_EXT_BEGIN_ISA
namespace {

// Two passes, of which the second stays in the nearest cache, if its counters are few beside the
// keys.
bool suits_two_passes(const SegmentPlan& plan, int bits) {
  constexpr int64_t kFewestMessages = 16 << 10;
  return bits > kMaxDigitBits && bits <= 2 * kMaxDigitBits &&
         plan.messages.count >= kFewestMessages && plan.segments.count <= 2 * plan.messages.count;
}

}  // namespace

std::span<const Key> sort_messages(Context& context, const SegmentPlan& plan) {
  const int64_t count = plan.messages.count;
  const int bits = std::bit_width<uint64_t>(plan.segments.count);
  Key* keys = context.scratch<Key>(count);
  if (suits_two_passes(plan, bits)) {
    const Buckets buckets(context, plan, std::min(bits / 2 + 2, kMaxDigitBits));
    context.parallel_for_ranges(buckets.count(), 1, [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) buckets.sort(i, keys + buckets.start(i));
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
