// The loops here are written for the compiler to vectorize.
#include "cpu/segments/indices.h"

#include <random>

ORT_EXT_BEGIN_ISA
namespace {

template <class Function>
auto visit(IndexArray array, Function function) {
  return array.type == DType::kInt64 ? function(static_cast<const int64_t*>(array.data))
                                     : function(static_cast<const int32_t*>(array.data));
}

int64_t largest_id(Context& context, const SegmentPlan& plan) {
  std::atomic<int64_t> largest = -1;
  context.parallel_for_ranges(plan.messages.count, 2 * kTaskIds, [&](int64_t begin, int64_t end) {
    const int64_t here = visit(plan.segments.ids, [&](const auto* ids) HWY_ATTR -> int64_t {
      auto top = ids[begin];
      for (int64_t i = begin; i < end; ++i) top = std::max(top, ids[i]);
      return top;
    });
    for (int64_t seen = largest; seen < here && !largest.compare_exchange_weak(seen, here);) {
    }
  });
  return largest;
}

bool offsets_are_valid(IndexArray offsets, int64_t count, int64_t messages) {
  return visit(offsets, [&](const auto* values) HWY_ATTR {
    int64_t decreases = 0;
    for (int64_t i = 1; i < count; ++i) decreases += values[i] < values[i - 1];
    return decreases == 0 && values[0] == 0 && values[count - 1] <= messages;
  });
}

}  // namespace

void settle_counts(Context& context, SegmentPlan& plan) {
  const Segments& segments = plan.segments;
  if (segments.count == kUnknownSize && !plan.set_count_from(largest_id(context, plan))) {
    fail_on_bad_index(plan);
  }
  if (const int64_t offsets = segments.count + segments.has_last_offset;
      segments.offsets && offsets > 0) {
    if (!offsets_are_valid(segments.offsets, offsets, plan.messages.count)) fail_on_bad_index(plan);
    if (segments.has_last_offset) plan.messages.count = segments.offsets[segments.count];
  }
}

void check_indices(Context& context, const SegmentPlan& plan) {
  for_each_block(context, plan, [&](int64_t begin, int count) {
    IndexBlock ids, rows;
    plan.segments.ids ? ids.read(plan.segments, begin, plan.messages.count, count) : ids.count_up();
    rows.read(plan.messages, begin, count);
    return ids.check() && rows.check();
  });
}

bool are_sorted(Context& context, const SegmentPlan& plan) {
  const IndexArray ids = plan.segments.ids;
  const int64_t count = plan.messages.count;
  return count == 0 ||
         (ids[0] >= 0 && ids[count - 1] < plan.segments.count && looks_sorted(plan) &&
          is_flawless(context, count - 1, [=](int64_t i) { return ids[i + 1] < ids[i]; }));
}

bool looks_sorted(const SegmentPlan& plan) {
  constexpr int64_t kSamples = 32;
  const int64_t count = plan.messages.count;
  int64_t previous = 0;
  for (int64_t at = 0; at + 1 < count; at += count / kSamples + 2) {
    const int64_t id = plan.segments.ids[at], next = plan.segments.ids[at + 1];
    if (id < previous || next < id) return false;
    previous = next;
  }
  return true;
}

int64_t estimate_longest_segment(const SegmentPlan& plan, int64_t resolution) {
  constexpr int64_t kChanceRepeats = 2;
  if (plan.messages.count <= resolution) return 0;
  const int64_t spacing = resolution / (4 * kChanceRepeats);
  std::vector<int64_t> sample(plan.messages.count / spacing);
  std::minstd_rand jitter;  // So that no period in the ids can hide a segment.
  for (int64_t i = 0; i < std::ssize(sample); ++i) {
    sample[i] = plan.segments.segment_for(plan.segments.ids[i * spacing + jitter() % spacing]);
  }
  std::erase(sample, plan.segments.count);  // The dropped.
  std::ranges::sort(sample);
  int64_t repeats = 0;
  for (int64_t i = 0; i < std::ssize(sample); ++i) repeats += sample[i] == sample[i - repeats];
  return repeats > kChanceRepeats ? repeats * spacing : 0;
}

ORT_EXT_END_ISA
