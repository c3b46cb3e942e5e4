// The inner loops over runs of rows that fit one vector. Such rows cost less than mispredicting
// where a run ends, so these loops hardly branch on that.
#pragma once

#include "cpu/segments/order.h"
#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

template <class T>
bool are_short_runs(const Messages& messages, const Block& block) {
  constexpr int kLongRun = 32;
  return messages.width <= VectorOf<T>::kLanes && messages.weights_per_message == 1 &&
         messages.padding_row < 0 && block.length < kLongRun * block.runs;
}

// Stores the running total after every message, and moves on by a row where a run starts.
template <class T, class Reducer, class V, bool kWeighted>
void scan_short_runs(const Messages& messages, const Block& block, Compute<T>* totals) {
  using Index = hwy::MakeSigned<Compute<T>>;
  const hn::RebindToSigned<typename V::Tag> indices;
  const int64_t width = messages.width, length = block.length;
  const T* data = static_cast<const T*>(messages.data);
  const T* weights = static_cast<const T*>(messages.weights);

  alignas(kCacheLine) Index advance[kBlock];
  fill(advance, length, 0);
  for (int run = 1; run < block.runs; ++run) advance[block.start[run]] = static_cast<Index>(width);

  V total = Reducer::template identity<V>();
  const auto add_message = [&](int64_t i) __attribute__((always_inline)) HWY_ATTR {
    if constexpr (V::kLanes > 4) {  // For narrower rows, the CPU runs far enough ahead by itself.
      const T* next = data + block.row[i + Sources::kAhead] * width;
      prefetch(next), prefetch(next + width - 1);
    }
    V x = load_first<V>(data + block.row[i] * width, width);
    if constexpr (kWeighted) x = x * broadcast<V>(weights[block.first_weight[i]]);
    const auto goes_on = hn::Eq(hn::Set(indices, advance[i]), hn::Zero(indices));
    total = select({hn::RebindMask(typename V::Tag(), goes_on)}, Reducer::combine(total, x), x);
    totals += advance[i];
    store(total, totals);
  };
  constexpr int kLine = kCacheLine / sizeof(int64_t);
  int64_t i = 0;
  for (; i + kLine <= length; i += kLine) {
    for (const void* array : block.upcoming) prefetch(array, i * sizeof(int64_t));
    if (V::kLanes <= 4 && block.is_contiguous) {
      const int64_t next_block = (block.row[i] + length) * width * sizeof(T);
      prefetch(data, next_block), prefetch(data, next_block + kCacheLine);
    }
#pragma GCC unroll 4
    for (int k = 0; k < kLine; ++k) add_message(i + k);
  }
  for (; i < length; ++i) add_message(i);
}

// Run r goes to totals[r * width], and up to a vector more is written.
template <class T, class Reducer>
void reduce_short_runs(const Messages& messages, const Block& block, Compute<T>* totals) {
  using Narrow = VectorOf<T, 4>;
  using Wide = VectorOf<T>;
  const auto scan = messages.weighted     ? scan_short_runs<T, Reducer, Wide, true>
                    : messages.width <= 4 ? scan_short_runs<T, Reducer, Narrow, false>
                                          : scan_short_runs<T, Reducer, Wide, false>;
  scan(messages, block, totals);
}

// Rows of width 1: a vector holds several messages of a run. Run r goes to totals[r].
template <class T, class Reducer>
void reduce_scalar_runs(const Messages& messages, const Block& block, Compute<T>* totals) {
  using Number = Compute<T>;
  using V = VectorOf<T>;
  const int count = block.start[block.runs];
  alignas(kCacheLine) Number values[kBlock + V::kLanes];
  read_scalars<T>(messages, block, count, values);

  const V identity = Reducer::template identity<V>();
  store(identity, values + count);
  for (int run = 0; run < block.runs; ++run) {
    const Number* at = values + block.start[run];
    int left = block.count(run);
    for (const void* array : block.upcoming) {
      prefetch(array, block.start[run] * sizeof(int64_t));
      prefetch(array, block.start[run] * sizeof(int64_t) + kCacheLine);
    }
    V total = identity;
    for (; left > V::kLanes; left -= V::kLanes, at += V::kLanes) {
      total = Reducer::combine(total, load<V>(at));
    }
    total = Reducer::combine(total, select(V::first(left), load<V>(at), identity));
    totals[run] = across_lanes<Reducer>(total).lane0();
  }
}

ORT_EXT_END_ISA
