#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kNarrow = 8;                 // The widest rows that are worth gathering first.
constexpr int64_t kBytesPerMessage = 32;       // The most that all tables together may take...
constexpr int64_t kFreeBytes = 16 << 10;       // ...beyond this.
constexpr int64_t kPartElements = 32 << 10;    // Less work is not worth waking a thread.
constexpr int64_t kMessagesPerRow = 8;         // With fewer in a part, merging starts to show.
constexpr int64_t kMaxPartMessages = 4 << 20;  // Bounds a chain of float additions.
constexpr int64_t kMaxParts = 64;

// The segment that takes an eighth or more of a sample, if there is one.
int32_t find_hot_segment(const SegmentPlan& plan) {
  constexpr int kSamples = 64;
  const int64_t count = plan.messages.count;
  if (count < 64 * kSamples) return -1;
  int32_t sample[kSamples];
  for (int i = 0; i < kSamples; ++i) {
    const int64_t id = plan.segments.ids[count / kSamples * i + i];
    sample[i] = static_cast<int32_t>(std::max<int64_t>(plan.segments.segment_for(id), -1));
  }
  int32_t hot = -1;
  int most = kSamples / 8 - 1;
  for (int32_t candidate : sample) {
    int votes = 0;
    for (int32_t other : sample) votes += other == candidate;
    if (votes > most) most = votes, hot = candidate;
  }
  return hot;
}

template <class T, class Reducer>
void reduce(Context& context, const SegmentPlan& plan, const TableLayout& layout, void* out) {
  using Number = Compute<T>;
  const int64_t width = plan.messages.width;
  const bool needs_count = plan.finish.needs_count();
  Table<Number, Reducer> table(context, plan, layout, needs_count);
  table.accumulate([&](int64_t begin, int count, const int32_t*, Staged<Number>& staged) {
    return stage_messages<T>(plan.messages, begin, count, staged);
  });

  const Writer<T, Reducer> writer(plan, out);
  table.merge([&](int64_t first, int size) HWY_ATTR {
    if (layout.stride == width && !needs_count) {
      return writer.write_elements(first * width, size * width, table.row(first), nullptr);
    }
    int64_t counts[kBlock];
    table.read_counts(first, size, counts);
    if (width == 1) {
      Number numbers[kBlock];
      for (int i = 0; i < size; ++i) numbers[i] = count_as<Number>(counts[i]);
      return writer.write_elements(first, size, table.row(first), numbers);
    }
    for (int i = 0; i < size; ++i) {
      writer.write_row(first + i, {0, width}, table.row(first + i), counts[i]);
    }
  });
}

}  // namespace

std::optional<TableLayout> TableLayout::choose(const SegmentPlan& plan) {
  const Messages& messages = plan.messages;
  const int64_t width = messages.width, count = messages.count;
  const bool simple_weights =
      messages.messages_per_weight == 1 &&
      (messages.weights_per_message == 1 || messages.columns_per_weight == 1);
  if (width > (messages.indices || messages.weighted ? kNarrow : kPanel) || !simple_weights ||
      plan.segments.count + kHotRows >= kMaxSegments) {
    return std::nullopt;
  }

  const int64_t number_size = std::max<int64_t>(size_of(plan.type), sizeof(float));
  TableLayout layout = {.parts = 1, .rows = plan.segments.count + 1, .stride = 1};
  if (width > 1)
    layout.stride = round_up(width, width <= kNarrow ? 4 : HWY_MAX_BYTES / number_size);
  const int64_t bytes = layout.rows * layout.stride * number_size;
  const int64_t affordable = (count * kBytesPerMessage + kFreeBytes) / bytes;
  const int64_t worthwhile = std::clamp<int64_t>(count * (width + 4) / kPartElements, 1, kMaxParts);
  const int64_t fewest =
      std::max(std::min<int64_t>(worthwhile, 2), divide_up(count, kMaxPartMessages));
  const int64_t most = std::min({worthwhile, affordable, count / (layout.rows * kMessagesPerRow)});
  // A power of two divides evenly among the usual numbers of threads.
  layout.parts = std::max(std::bit_ceil<uint64_t>(fewest), std::bit_floor<uint64_t>(most));
  if (layout.parts > affordable) return std::nullopt;

  layout.hot_segment = find_hot_segment(plan);
  if (layout.hot_segment >= 0) layout.rows += kHotRows;
  return layout;
}

void reduce_by_table(Context& context, const SegmentPlan& plan, const TableLayout& layout,
                     void* out) {
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    reduce<T, Reducer>(context, plan, layout, out);
  });
}

ORT_EXT_END_ISA
