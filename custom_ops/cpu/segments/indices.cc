// The loops here are written for the compiler to vectorize.
#include "cpu/segments/indices.h"

#include <numeric>

ORT_EXT_BEGIN_ISA
namespace {

template <class Function>
auto visit(IndexArray array, Function function) {
  return array.type == DType::kInt64 ? function(static_cast<const int64_t*>(array.data))
                                     : function(static_cast<const int32_t*>(array.data));
}

// Copies the values, and tells whether all are in [0, limit), as they nearly always are.
template <class From, class To>
bool copy_if_below(const From* from, int count, int64_t limit, To* __restrict to) {
  using Unsigned = std::make_unsigned_t<From>;
  const auto last = static_cast<Unsigned>(std::min<int64_t>(limit - 1, kHighest<From>));
  Unsigned signs = 0;
  for (int i = 0; i < count; ++i) {
    const auto value = static_cast<Unsigned>(from[i]);
    signs |= value | (last - value);
    to[i] = static_cast<To>(from[i]);
  }
  return static_cast<From>(signs) >= 0;
}

template <class To, class Resolve>
bool read(IndexArray array, int64_t begin, int count, int64_t limit, To* to, Resolve resolve) {
  return visit(array, [&](const auto* values) HWY_ATTR {
    if (copy_if_below(values + begin, count, limit, to)) return true;
    int64_t signs = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t resolved = resolve(values[begin + i]);
      signs |= resolved;
      to[i] = static_cast<To>(resolved);
    }
    return signs >= 0;
  });
}

int64_t largest_id(Context& context, const SegmentPlan& plan) {
  std::atomic<int64_t> largest = -1;
  context.parallel_for_ranges(plan.messages.count, 32 << 10, [&](int64_t begin, int64_t end) {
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

bool read_segments(const Segments& segments, int64_t begin, int count, int32_t* to) {
  return read(segments.ids, begin, count, segments.count, to,
              [segments](int64_t id) { return segments.segment_for(id); });
}

bool read_rows(const Messages& messages, int64_t begin, int count, int64_t* to) {
  if (!messages.indices) {
    for (int i = 0; i < count; ++i) to[i] = begin + i;
    return true;
  }
  return read(messages.indices, begin, count, messages.rows, to,
              [messages](int64_t index) { return messages.row_for(index); });
}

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
    int32_t segments[kBlock];
    int64_t rows[kBlock];
    return (!plan.segments.ids || read_segments(plan.segments, begin, count, segments)) &&
           read_rows(plan.messages, begin, count, rows);
  });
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

bool read_keys(const SegmentPlan& plan, int64_t begin, int count, Key* to) {
  alignas(kCacheLine) int32_t segments[kBlock];
  alignas(kCacheLine) int64_t payloads[kBlock];
  if (!read_segments(plan.segments, begin, count, segments) ||
      !read_rows(plan.messages, begin, count, payloads)) {
    return false;
  }
  if (!keys_hold_rows(plan.messages)) std::iota(payloads, payloads + count, begin);
  for (int i = 0; i < count; ++i) to[i] = Key::of(segments[i], payloads[i]);
  return true;
}

std::span<const Key> sort_messages(Context& context, const SegmentPlan& plan) {
  const int64_t count = plan.messages.count;
  Key *keys = context.scratch<Key>(count), *spare = context.scratch<Key>(count);
  for_each_block(context, plan, [&](int64_t begin, int size) {
    return read_keys(plan, begin, size, keys + begin);
  });
  sort_by_group(context, keys, spare, count, plan.segments.count);
  const auto is_kept = [&](Key key) { return key.group() < plan.segments.count; };
  return {keys, std::partition_point(keys, keys + count, is_kept)};
}

bool Sources::find(const SegmentPlan& plan, int64_t begin, int64_t end, int count) {
  const Messages messages = plan.messages;
  const int known = static_cast<int>(std::min<int64_t>(count + kAhead, end - begin));
  is_contiguous = !messages.indices;
  const auto after = [&](IndexArray array) -> const void* {
    return array ? visit(array,
                         [&](const auto* values) -> const void* { return values + begin + known; })
                 : row;
  };
  upcoming = {after(messages.indices), after(plan.segments.ids)};
  if (is_contiguous) std::swap(upcoming[0], upcoming[1]);
  // read_scalars needs only the first of consecutive rows.
  if (is_contiguous && messages.width == 1 && !messages.weighted) return row[0] = begin, true;
  for (int i = known; i < count + kAhead; ++i) row[i] = first_weight[i] = 0;
  for (int i = 0; messages.weighted && i < known; ++i) {
    first_weight[i] = messages.first_weight(begin + i);
  }
  return read_rows(messages, begin, known, row);
}

void Sources::find(const Messages& given, std::span<const Key> keys, int count) {
  const Messages messages = given;
  const int known = static_cast<int>(std::min<size_t>(count + kAhead, keys.size()));
  is_contiguous = false;
  upcoming = {keys.data() + known, row};
  for (int i = known; i < count + kAhead; ++i) row[i] = first_weight[i] = 0;
  for (int i = 0; i < known; ++i) row[i] = keys[i].payload();
  if (keys_hold_rows(messages)) return;
  for (int i = 0; i < known; ++i) first_weight[i] = messages.first_weight(row[i]);
  if (!messages.indices) return;
  visit(messages.indices, [&](const auto* indices) HWY_ATTR {  // read_keys has checked them.
    for (int i = 0; i < known; ++i) row[i] = indices[row[i]];
  });
  for (int i = 0; i < known; ++i) row[i] += row[i] < 0 ? messages.rows : 0;
}

ORT_EXT_END_ISA
