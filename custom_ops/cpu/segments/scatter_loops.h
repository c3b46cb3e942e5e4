// The inner loops that combine messages into rows in memory. They do little for each message, so
// that the CPU has many misses of the cache under way at once.
#pragma once

#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

// How each vector of a row finds its weights: it loads a few, and repeats each over its head.
template <class V>
struct HeadLookup {
  using Index = hwy::MakeSigned<Lane<V>>;

  int32_t first[kPanel / V::kLanes], count[kPanel / V::kLanes];
  Index lane[kPanel];

  HWY_NOINLINE explicit HeadLookup(const Messages& messages) {
    int32_t head = 0;
    for (int64_t column = 0, left = messages.columns_per_weight;
         column < round_up(messages.width, V::kLanes); ++column) {
      const int64_t k = column / V::kLanes;
      if (column % V::kLanes == 0) first[k] = head;
      lane[column] = head - first[k];
      count[k] = head - first[k] + 1;
      if (--left == 0 && column + 1 < messages.width) ++head, left = messages.columns_per_weight;
    }
  }

  template <class T>
  HWY_INLINE V weights(const T* own, int64_t at) const {
    const int64_t k = at / V::kLanes;
    const V few = load_first<V>(own + first[k], count[k]);
    return hn::TableLookupLanes(few.raw, hn::SetTableIndices(typename V::Tag(), lane + at));
  }
};

struct Prefetching {
  bool rows;     // Whether narrow rows and their totals need it. Wider ones always get it.
  int64_t lead;  // By how many messages.
  bool streams;  // Whether the ids, and what else is read in order, need it.
};

// Message i goes to totals + slots.values[i] * stride.
template <class Number>
struct Scatter {
  const Messages& messages;
  const MessageBlock& located;
  const IndexBlock& slots;
  Number* totals;
  int64_t stride;
  bool counts_in_lane;
  Prefetching prefetching;
};

// Takes messages [begin, end), and returns where it stopped: at the end, or at a value past its
// limit. kVectors is 1 for a row that fits V, more for one of exactly so many, and 0 for any width.
// A whole vector is stored at the end of a row, since a masked store could not be forwarded to the
// next load.
template <class T, class Reducer, class V, int kVectors, Weighting kWeighting>
HWY_NOINLINE int64_t scatter_rows(const Scatter<Compute<T>>& job, int64_t begin, int64_t end) {
  using Number = Compute<T>;
  constexpr bool kOneVector = kVectors == 1, kWeighted = kWeighting != Weighting::kNone;
  const int64_t width = V::kLanes == 1 ? 1
                        : kVectors > 1 ? kVectors * V::kLanes
                                       : job.messages.width;
  const int64_t row_bytes = width * sizeof(T);
  const int64_t stride = kVectors > 0 ? kVectors * V::kLanes : job.stride;
  const int64_t whole = kOneVector ? 0 : width / V::kLanes * V::kLanes, rest = width - whole;
  const int64_t lead = job.prefetching.lead;
  const bool streams = job.prefetching.streams;
  const int64_t weight_count =
      kWeighting == Weighting::kPerHead ? job.messages.weights_per_message : 1;
  const T* data = static_cast<const T*>(job.located.data);
  const Source<T> source(job.located, row_bytes, lead, weight_count);
  const uint64_t *slots = job.slots.values, slot_limit = job.slots.limit;
  Number* const totals = job.totals;
  const auto lookup = [&]() HWY_ATTR {
    if constexpr (kWeighting == Weighting::kPerHead) {
      return HeadLookup<V>(job.messages);
    } else {
      return 0;
    }
  }();
  const auto in_row = V::first(rest);
  const V padding =
      select(V::first(rest + job.counts_in_lane), V(std::is_same_v<Reducer, Sum> ? 1 : 0),
             Reducer::template identity<V>());

  const auto add = [&](int64_t i, const T* row,
                       bool prefetches) __attribute__((always_inline)) HWY_ATTR {
    if (HWY_UNLIKELY(slots[i] >= slot_limit)) return false;
    Number* to = totals + slots[i] * stride;
    const void* next_row = source.later_row(i);
    const Number* next_to = offset_by(totals, slots[i + lead] * stride * sizeof(Number));
    const T* own = kWeighted ? source.weights(i) : nullptr;
    if (kWeighted && prefetches) prefetch(source.later_weights(i));
    const auto weight_at = [&](int64_t at) HWY_ATTR {
      if constexpr (kWeighting == Weighting::kPerHead) {
        return lookup.weights(own, at);
      } else {
        return broadcast<V>(kWeighted ? *own : T{});
      }
    };
    for (int64_t at = 0; at < whole; at += V::kLanes) {
      prefetch(next_row, at * sizeof(T)), prefetch(next_to, at * sizeof(Number));
      const V total = load<V>(to + at), x = load<V>(row + at);
      store(kWeighted ? combine_weighted<Reducer>(total, x, weight_at(at))
                      : Reducer::combine(total, x),
            to + at);
    }
    if (prefetches && V::kLanes > 4) prefetch(next_row, stride * sizeof(T) - 1);
    if (kOneVector || rest > 0) {
      if (prefetches) {
        prefetch(next_row, whole * sizeof(T)), prefetch(next_to, whole * sizeof(Number));
      }
      const auto part = V::kLanes == 1 ? load<V>(row) : load_first_or(padding, row + whole, rest);
      const V x = !kWeighted       ? part
                  : V::kLanes == 1 ? part * weight_at(0)
                                   : select(in_row, part * weight_at(whole), padding);
      store(Reducer::combine(load<V>(to + whole), x), to + whole);
    }
    return true;
  };
  const auto add_indexed = [&](int64_t i, bool prefetches) __attribute__((always_inline)) HWY_ATTR {
    return !source.is_past_limit(i) && add(i, source.row(i), prefetches);
  };

  const auto fetch_line = [&](const IndexBlock& block, int64_t at) __attribute__((always_inline)) {
    prefetch(block.upcoming, at * sizeof(uint64_t));
  };
  int64_t i = begin;
  // A message takes two cycles here, so each instruction saved shows.
  if constexpr (kOneVector && V::kLanes <= 8 &&
                (std::is_same_v<Reducer, Sum> || std::is_same_v<T, float>)) {
    constexpr int kStep = 4;
    const auto run = [&](bool is_contiguous) __attribute__((always_inline)) HWY_ATTR {
      for (; i + kStep <= end; i += kStep) {
        if (streams) {
          fetch_line(job.slots, i);
          if (!is_contiguous) fetch_line(job.located.rows, i);
          for (size_t at = 0; is_contiguous && at < kStep * V::kLanes * sizeof(T);
               at += kCacheLine) {
            prefetch(data, (i + kBlock) * row_bytes + at);
          }
        }
#pragma GCC unroll 4
        for (int k = 0; k < kStep; ++k) {
          const bool added =
              is_contiguous ? add(i + k, data + (i + k) * width, false) : add_indexed(i + k, false);
          if (!added) return void(i += k);
        }
      }
    };
    const bool in_order = !kWeighted && job.located.is_contiguous;
    if (!job.prefetching.rows) in_order ? run(true) : run(false);
  }
  for (const int64_t step = streams ? kCacheLine / sizeof(uint64_t) : kBlock; i < end;) {
    fetch_line(job.slots, i), fetch_line(job.located.rows, i);
    for (const int64_t stop = std::min(i + step, end); i < stop; ++i) {
      if (!add_indexed(i, true)) return i;
    }
  }
  return i;
}

template <class T, class Reducer, class V, int kVectors>
auto scatter_loop_for_weights(const Messages& messages) {
  if (!messages.weighted) return &scatter_rows<T, Reducer, V, kVectors, Weighting::kNone>;
  if constexpr (kIsFavoured<T, Reducer>) {
    if (messages.weights_per_message == 1) {
      return &scatter_rows<T, Reducer, V, kVectors, Weighting::kPerMessage>;
    }
  }
  return &scatter_rows<T, Reducer, VectorOf<T>, 0, Weighting::kPerHead>;
}

template <class T, class Reducer, int kLanes = 1>
auto scatter_loop(const Messages& messages, int64_t stride) {
  using V = VectorOf<T, kLanes>;
  if (stride <= kLanes) return scatter_loop_for_weights<T, Reducer, V, 1>(messages);
  if constexpr (kLanes < VectorOf<T>::kLanes) {
    return scatter_loop<T, Reducer, 2 * kLanes>(messages, stride);
  } else {
    if constexpr (kIsFavoured<T, Reducer>) {
      if (messages.width == 2 * kLanes) return scatter_loop_for_weights<T, Reducer, V, 2>(messages);
    }
    return scatter_loop_for_weights<T, Reducer, V, 0>(messages);
  }
}

ORT_EXT_END_ISA
