#include "cpu/segments/in_output.h"

#include "cpu/segments/indices.h"
#include "cpu/segments/sink.h"

ORT_EXT_BEGIN_ISA
namespace {

// Returns where it stopped: at `end`, or at a value past its limit. Messages of segment `dropped`
// are skipped. It prefetches `per_message` bytes of `upcoming` for each.
template <class T, class Reducer, class V>
int add_rows(const Messages& messages, const MessageBlock& located, const IndexBlock& ids,
             uint64_t dropped, int begin, int end, T* out, const void* upcoming,
             int64_t per_message) {
  constexpr bool kMayBeWide = V::kLanes == VectorOf<T>::kLanes;
  const int64_t width = V::kLanes == 1 ? 1 : messages.width, row_bytes = width * sizeof(T);
  const int64_t lead = lead_for(2 * row_bytes, dropped * row_bytes);
  const T* data = static_cast<const T*>(located.data);
  const Source<T> source(located, row_bytes, lead);
  const uint64_t *segments = ids.values, id_limit = ids.limit;
  const bool weighted = messages.weighted;
  int64_t i = begin;
  const bool is_far = V::kLanes > 1 || outgrows_cache_at_random(dropped * sizeof(T));
  if (!is_far && !weighted) {  // Here each instruction saved shows.
    constexpr int kStep = 4;
    const auto run = [&](bool is_contiguous) __attribute__((always_inline)) HWY_ATTR {
      for (; i + kStep <= end; i += kStep) {
        if (!is_contiguous) prefetch(upcoming, i * per_message);
#pragma GCC unroll 4
        for (int k = 0; k < kStep; ++k) {
          const uint64_t segment = segments[i + k];
          if (HWY_UNLIKELY(segment >= dropped) || (!is_contiguous && source.is_past_limit(i + k)))
            return void(i += k);
          const T* row = is_contiguous ? data + i + k : source.row(i + k);
          store(Reducer::combine(load<V>(out + segment), load<V>(row)), out + segment);
        }
      }
    };
    located.is_contiguous ? run(true) : run(false);
  }
  for (; i < end; ++i) {
    const uint64_t segment = segments[i];
    if (source.is_past_limit(i)) return static_cast<int>(i);
    if (HWY_UNLIKELY(segment >= dropped)) {
      if (segment >= id_limit) return static_cast<int>(i);
      continue;
    }
    prefetch(upcoming, i * per_message);
    const T* row = source.row(i);
    T* to = out + segment * width;
    const void* next_row = source.later_row(i);
    const void* next_to = offset_by(out, segments[i + lead] * row_bytes);
    const auto fetch = [&](int64_t byte) {
      prefetch(next_to, byte);
      if (kMayBeWide) prefetch(next_row, byte);
    };
    const auto add = [&](auto step) HWY_ATTR {
      if (is_far) fetch(step.at * sizeof(T));
      V x = step.load(row);
      if (weighted) x = x * V(*source.weights(i));
      step.store(Reducer::combine(step.load(to), x), to);
    };
    if (V::kLanes > 1) fetch(round_up(width, V::kLanes) * sizeof(T) - 1);
    kMayBeWide ? for_each_vector<V>(width, add) : add(Step<V, V::kLanes == 1>{0, width});
  }
  return end;
}

// Appends the keys of segments [first, end) to `to`, and may write a vector more.
int pick(const Key* keys, int count, int64_t first, int64_t end, Key* to) {
  using V = VectorOf<uint64_t>;
  const V lowest(Key::of(first, 0).bits), span(Key::of(end - first, 0).bits);
  int found = 0;
  for_each_vector<V>(count, [&](auto step) HWY_ATTR {
    const V key = step.load(&keys->bits, V(UINT64_MAX));
    const auto is_own = key - lowest < span;
    store(V(hn::Compress(key.raw, is_own.raw)), &to[found].bits);
    found += is_own.count();
  });
  return found;
}

template <class T, class Reducer>
class OutputReducer {
 public:
  OutputReducer(const SegmentPlan& plan, T* out) : plan_(plan), out_(out) {}

  // There is no telling how many threads will come. So each takes a slice, fills it, and goes on to
  // the next for as long as that is free. A row takes its messages in order whoever owns it.
  void run(Context& context) const {
    const int64_t segments = plan_.segments.count, width = plan_.messages.width;
    // A large base would swallow small messages that were added to it one by one.
    const bool adds_base_last = kIsFloatSum<T, Reducer> && plan_.base;
    const int64_t elements = (segments + plan_.messages.count) * width / 8 + plan_.messages.count;
    const int64_t slices = std::clamp<int64_t>(elements / kTaskElements, 1, kMaxOutputSlices);
    std::atomic<bool> taken[kMaxOutputSlices] = {};
    run_checked(context, plan_, slices, [&](int64_t first) {
      const auto start = [&](int64_t slice) { return segments * slice / slices; };
      int64_t end = first;
      for (; end < slices && !taken[end].exchange(true); ++end) {
        if (adds_base_last) {
          fill(out_ + start(end) * width, (start(end + 1) - start(end)) * width, -0.0);
        } else {
          Sink<T, Reducer>(plan_, out_).write_empty(start(end), start(end + 1), {0, width});
        }
      }
      if (end == first) return true;
      if (!(end - first == slices ? add_all() : add_own(start(first), start(end)))) return false;
      if (const int64_t at = start(first) * width; adds_base_last) {
        combine_into<Reducer>(out_ + at, static_cast<const T*>(plan_.base) + at,
                              start(end) * width - at);
      }
      return true;
    });
  }

 private:
  // It prefetches the ids of messages [begin, end), which come next.
  bool add(MessageBlock& located, IndexBlock& ids, int count, int64_t begin, int64_t end) const {
    const int64_t width = plan_.messages.width;
    const auto loop = width == 1                        ? add_rows<T, Reducer, VectorOf<T, 1>>
                      : width <= VectorOf<T, 4>::kLanes ? add_rows<T, Reducer, VectorOf<T, 4>>
                                                        : add_rows<T, Reducer, VectorOf<T>>;
    for (int done = 0;;) {
      done = loop(plan_.messages, located, ids, plan_.segments.count, done, count, out_,
                  plan_.segments.ids.address_of(begin), (end - begin) * sizeof(int64_t) / kBlock);
      if (done == count) return true;
      if (!ids.check() || !located.rows.check()) return false;
    }
  }

  bool add_all() const {
    const int64_t messages = plan_.messages.count;
    for (int64_t at = 0; at < messages; at += kBlock) {
      const int count = block_size(at, messages);
      IndexBlock ids;
      MessageBlock located;
      ids.read(plan_.segments, at, messages, count);
      located.find(plan_, at, count);
      if (!add(located, ids, count, at, at)) return false;
    }
    return true;
  }

  bool add_own(int64_t first_segment, int64_t end_segment) const {
    const int64_t messages = plan_.messages.count;
    alignas(kCacheLine) Key keys[kBlock], own[2 * kBlock + kAhead + HWY_MAX_BYTES / sizeof(Key)];
    for (int64_t at = 0, held = 0; at < messages || held > 0;) {
      const int64_t begin = at;
      for (int count; at < messages && held < kBlock + kAhead; at += count) {
        count = block_size(at, messages);
        if (!read_keys(plan_, at, count, keys)) return false;
        held += pick(keys, count, first_segment, end_segment, own + held);
      }
      const int count = block_size(0, held);
      IndexBlock ids;
      MessageBlock located;
      ids.generate(held, count, [&](int i) { return own[i].bits >> kPositionBits; });
      located.find(plan_, {own, own + held}, count);
      add(located, ids, count, at, at + (at - begin));
      held = std::copy(own + count, own + held, own) - own;
    }
    return true;
  }

  const SegmentPlan& plan_;
  T* out_;
};

}  // namespace

void reduce_in_output(Context& context, const SegmentPlan& plan, void* out) {
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    if constexpr (!kIsHalf<T>) OutputReducer<T, Reducer>(plan, static_cast<T*>(out)).run(context);
  });
}

ORT_EXT_END_ISA
