#include "cpu/segments/by_tables.h"

ORT_EXT_BEGIN_ISA

int64_t table_parts(const SegmentPlan& plan) {
  constexpr int64_t kBytesPerMessage = 32;  // The most that all tables together may take...
  constexpr int64_t kFreeBytes = 16 << 10;  // ...beyond this.
  constexpr int64_t kMessagesPerRow = 8;    // With fewer in a part, merging starts to show.
  constexpr int64_t kMaxParts = 64;
  if (!fits_tables(plan)) return 0;

  const int64_t width = plan.messages.width, count = plan.messages.count;
  const int64_t rows = plan.segments.count + 1 + kSpareRows;
  const int64_t bytes = table_bytes(RowLayout(plan), plan.segments.count + 1);
  // Beyond the cache, tables beat buckets only by reading the messages in sequence.
  if (plan.messages.indices && bytes > 8 << 20) return 0;
  const int64_t affordable = (count * kBytesPerMessage + kFreeBytes) / bytes;
  const int64_t worthwhile = std::clamp<int64_t>(count / fewest_task_messages(width), 1, kMaxParts);
  const int64_t most = std::min({worthwhile, affordable, count / (rows * kMessagesPerRow)});
  // A power of two divides evenly among the usual numbers of threads.
  const int64_t parts = std::bit_floor<uint64_t>(std::max(std::min<int64_t>(worthwhile, 2), most));
  return parts <= affordable ? parts : 0;
}

void reduce_by_tables(Context& context, const SegmentPlan& plan, int64_t parts, void* out) {
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    const Tables<Compute<T>, Reducer> tables(context, plan, parts);
    tables.template add_messages<T>();
    tables.merge([&](int64_t first, int64_t end) {
      write_table(Writer<T, Reducer>(plan, out), tables.merged(), 0, first, end);
    });
  });
}

ORT_EXT_END_ISA
