// The loops here are written for the compiler to vectorize.
#include "cpu/segments/blocks.h"

#include <numeric>

ORT_EXT_BEGIN_ISA
namespace {

alignas(kCacheLine) constexpr auto kCounting = [] {
  std::array<uint64_t, kBlock + kAhead> values = {};
  std::iota(values.begin(), values.end(), 0);
  return values;
}();

// Its top bit is set unless the value is below the limit, which is at most 2^63.
HWY_INLINE uint64_t excess(uint64_t value, uint64_t limit) { return value | (limit - 1 - value); }

}  // namespace

void IndexBlock::read(const Segments& segments, int64_t begin, int64_t end, int count) {
  const auto copy = [&](const auto* from)
                        HWY_ATTR { generate(end - begin, count, [=](int i) { return from[i]; }); };
  if (segments.ids.type == DType::kInt32) {
    copy(static_cast<const int32_t*>(segments.ids.data) + begin);
  } else {
    values = static_cast<const uint64_t*>(segments.ids.data) + begin;
    if (end - begin < count + kAhead) copy(values);
  }
  upcoming = segments.ids.address_of(begin + count);
  limit = segments.count, count_ = count, negatives_ = segments.negative_ids;
}

void IndexBlock::read(const Messages& messages, int64_t begin, int count) {
  if (!messages.indices) return count_up();
  // An index means what an id does that wraps.
  read({messages.rows, messages.indices, NegativeIds::kWrap}, begin, messages.count, count);
}

void IndexBlock::count_up() { values = kCounting.data(), limit = kChecked, count_ = kBlock; }

bool IndexBlock::check() {
  if (limit == kChecked) return true;
  const Segments segments = {static_cast<int64_t>(limit), {}, negatives_};
  const int count = count_;
  uint64_t signs = 0;
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) signs |= excess(values[i], limit);
  if (signs >> 63) {
    uint64_t* edited = edit();
    signs = 0;
    for (int i = 0; i < count; ++i) {
      signs |= edited[i] = segments.segment_for(static_cast<int64_t>(edited[i]));
    }
    if (signs >> 63) return false;
  }
  limit = kChecked;
  return true;
}

uint64_t* IndexBlock::edit() {
  if (values != buffer_) convert(values, count_ + kAhead, buffer_);
  values = buffer_;
  return buffer_;
}

void MessageBlock::find(const SegmentPlan& plan, int64_t begin, int count) {
  const Messages& messages = plan.messages;
  const auto skip = [&](const void* array, int64_t elements) {
    return offset_by(array, elements * size_of(plan.type));
  };
  is_contiguous = !messages.indices;
  data = is_contiguous ? skip(messages.data, begin * messages.width) : messages.data;
  rows.read(messages, begin, count);

  const int64_t sharing = messages.messages_per_weight;
  weights = skip(messages.weights, sharing == 1 ? messages.first_weight(begin) : 0);
  sharing == 1 ? weight_rows.count_up()
               : weight_rows.generate(count, count, [=](int i) { return (begin + i) / sharing; });
}

void MessageBlock::find(const SegmentPlan& plan, std::span<const Key> keys, int count) {
  const Messages messages = plan.messages;
  const auto payload = [keys](int i) { return keys[i].payload(); };
  const int64_t known = std::ssize(keys), sharing = messages.messages_per_weight;
  is_contiguous = false;
  data = messages.data, weights = messages.weights;
  if (!messages.indices || keys_hold_rows(messages)) {
    rows.generate(known, count, payload);
  } else {  // read_keys has checked the indices.
    rows.generate(known, count,
                  [&](int i) { return messages.row_for(messages.indices[payload(i)]); });
  }
  if (!messages.weighted) return weight_rows.count_up();
  sharing == 1 ? weight_rows.generate(known, count, payload)
               : weight_rows.generate(known, count, [&](int i) { return payload(i) / sharing; });
}

bool read_keys(const SegmentPlan& plan, int64_t begin, int count, Key* __restrict to) {
  const Messages& messages = plan.messages;
  IndexBlock ids, rows;
  ids.read(plan.segments, begin, messages.count, count);
  rows.read(messages, begin, count);
  const bool holds_rows = messages.indices && keys_hold_rows(messages);
  if (!holds_rows && !rows.check()) return false;

  const auto join = [&]() HWY_ATTR {
    const uint64_t *groups = ids.values, *payloads = holds_rows ? rows.values : kCounting.data();
    const uint64_t first = holds_rows ? 0 : begin, segments = ids.limit, limit = messages.rows;
    uint64_t signs = 0;
    for (int i = 0; i < count; ++i) {
      signs |= excess(groups[i], segments) | excess(payloads[i], limit);
      to[i] = Key::of(groups[i], first + payloads[i]);
    }
    return signs >> 63 == 0;
  };
  return join() || (ids.check() && rows.check() && (join(), true));
}

ORT_EXT_END_ISA
