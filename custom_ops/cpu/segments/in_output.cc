#include "cpu/segments/in_output.h"

#include "cpu/segments/writer.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kMaxWidth = 4;
constexpr int64_t kMaxChain = 1 << 20;  // They are added by one thread, in one chain.

template <class T, class Reducer>
void add_block(const Messages& messages, const Sources& sources, const int32_t* segments, int count,
               int32_t dropped, T* out) {
  using V = VectorOf<T, kMaxWidth>;
  const int64_t width = messages.width;
  if (width == 1) {
    T values[kBlock];
    read_scalars<T>(messages, sources, count, values);
    for (int i = 0; i < count; ++i) {
      if (segments[i] != dropped) out[segments[i]] = Reducer::combine(out[segments[i]], values[i]);
    }
    return;
  }
  const T* data = static_cast<const T*>(messages.data);
  for (int i = 0; i < count; ++i) {
    prefetch(out, segments[std::min(i + Sources::kAhead, count - 1)] * width * sizeof(T));
    if (segments[i] == dropped) continue;
    T* to = out + segments[i] * width;
    V x = load_first<V>(data + sources.row[i] * width, width);
    if (messages.weighted)
      x = x * V(static_cast<const T*>(messages.weights)[sources.first_weight[i]]);
    store_first(Reducer::combine(load_first<V>(to, width), x), to, width);
  }
}

template <class T, class Reducer>
void reduce(Context& context, const SegmentPlan& plan, T* out) {
  const Writer<T, Reducer> writer(plan, out);
  writer.write_all_empty(context, plan.segments.count);
  const int64_t messages = plan.messages.count;
  for (int64_t at = 0; at < messages; at += kBlock) {
    const int count = static_cast<int>(std::min<int64_t>(kBlock, messages - at));
    alignas(kCacheLine) int32_t segments[kBlock];
    Sources sources;
    if (!read_segments(plan.segments, at, count, segments) ||
        !sources.find(plan, at, messages, count)) {
      fail_on_bad_index(plan);
    }
    add_block<T, Reducer>(plan.messages, sources, segments, count,
                          static_cast<int32_t>(plan.segments.count), out);
  }
}

}  // namespace

bool suits_output(const SegmentPlan& plan) {
  const Messages& messages = plan.messages;
  return size_of(plan.type) >= sizeof(float) && !plan.finish.needs_count() &&
         messages.width <= std::min<int64_t>(kMaxWidth, HWY_MAX_BYTES / size_of(plan.type)) &&
         messages.weights_per_message == 1 && messages.count <= kMaxChain &&
         plan.segments.count >= 2 * messages.count;
}

void reduce_in_output(Context& context, const SegmentPlan& plan, void* out) {
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    if constexpr (!kIsHalf<T>) reduce<T, Reducer>(context, plan, static_cast<T*>(out));
  });
}

ORT_EXT_END_ISA
