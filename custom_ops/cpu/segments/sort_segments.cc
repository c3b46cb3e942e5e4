#include "cpu/kernels.h"
#include "cpu/segments/sorting.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kTaskMessages = 16 << 10;

// Whether the ids are their own answer: in order, in range, and none of them negative.
bool are_sorted(Context& context, const SegmentPlan& plan) {
  const IndexArray ids = plan.segments.ids;
  const int64_t count = plan.messages.count;
  if (count == 0) return true;
  if (ids[0] < 0 || ids[count - 1] >= plan.segments.count || !looks_sorted(plan)) return false;
  std::atomic<bool> sorted = true;
  context.parallel_for_ranges(count - 1, kTaskMessages, [&](int64_t begin, int64_t end) HWY_ATTR {
    int64_t decreases = 0;
    for (int64_t i = begin; i < end; ++i) decreases += ids[i + 1] < ids[i];
    if (decreases > 0) sorted = false;
  });
  return sorted;
}

template <class KeyAt>
void write_outputs(Context& context, int64_t count, KeyAt key_at) {
  auto* ids = static_cast<int32_t*>(context.output(0, {count}));
  auto* order = static_cast<int64_t*>(context.output(1, {count}));
  const IndexArray indices = context.input(2).indices();
  context.parallel_for_ranges(count, kTaskMessages, [=](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) ids[i] = key_at(i).group();
    for (int64_t i = begin; i < end; ++i) {
      order[i] = indices ? indices[key_at(i).payload()] : key_at(i).payload();
    }
  });
}

}  // namespace

void sort_segments(Context& context) {
  SegmentPlan plan = plan_sort_segments(context);
  settle_counts(context, plan);
  if (are_sorted(context, plan)) {
    const IndexArray ids = plan.segments.ids;
    return write_outputs(context, plan.messages.count,
                         [=](int64_t i) { return Key::of(ids[i], i); });
  }
  const std::span<const Key> keys = sort_messages(context, plan);
  write_outputs(context, std::ssize(keys), [=](int64_t i) { return keys[i]; });
}

ORT_EXT_END_ISA
