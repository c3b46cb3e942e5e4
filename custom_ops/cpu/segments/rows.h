// Small loops over rows that every strategy uses.
#pragma once

#include "cpu/segments/indices.h"

ORT_EXT_BEGIN_ISA

// Wider rows are cut into panels of this many columns, so that a row's totals fit the stack.
inline constexpr int kPanel = 512;
inline constexpr int kBufferElements = 4096;
inline constexpr size_t kSecondLevelCacheBytes = 512 << 10;

struct Columns {
  int64_t begin, count;

  static Columns panel(int64_t index, int64_t width) {
    return {index * kPanel, std::min<int64_t>(kPanel, width - index * kPanel)};
  }
};

enum class Weighting { kNone, kPerMessage, kPerHead, kPerElement };

template <class Reducer, class V>
HWY_INLINE V combine_weighted(V total, V x, V weight) {
  return std::is_same_v<Reducer, Sum> ? mul_add(x, weight, total)
                                      : Reducer::combine(total, x * weight);
}

template <class Reducer, class Number>
HWY_NOINLINE void combine_into(Number* totals, const Number* more, int64_t size) {
  for_each_vector<VectorOf<Number>>(size, [&](auto step) HWY_ATTR {
    step.store(Reducer::combine(step.load(totals), step.load(more)), totals);
  });
}

// to[i] = from[at[i]], widened, for at most kBlock.
template <class T, class Index>
void gather(const T* from, const Index* at, int count, Compute<T>* __restrict to) {
  if constexpr (kIsHalf<T>) {
    uint16_t picked[kBlock];
    gather(reinterpret_cast<const uint16_t*>(from), at, count, picked);
    convert(reinterpret_cast<const T*>(picked), count, to);
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) to[i] = from[at[i]];
  }
}

// A block of messages of width 1, weighted.
template <class T>
HWY_NOINLINE void read_scalars(const Messages& messages, const Sources& sources, int count,
                               Compute<T>* to) {
  const auto read = [&](const void* array, const int64_t* at, bool contiguous,
                        Compute<T>* values) HWY_ATTR {
    const T* from = static_cast<const T*>(array);
    contiguous ? convert(from + at[0], count, values) : gather(from, at, count, values);
  };
  read(messages.data, sources.row, sources.is_contiguous, to);
  if (messages.weighted && count > 0) {
    alignas(kCacheLine) Compute<T> weights[kBlock];
    read(messages.weights, sources.first_weight,
         sources.is_contiguous && messages.messages_per_weight == 1, weights);
    combine_into<Product>(to, weights, count);
  }
}

// Calls function(T{}, Reducer{}).
template <class Function>
void visit_type_and_reducer(const SegmentPlan& plan, Function function) {
  SegmentTypes::visit(plan.type, [&](auto element) {
    visit_reducer(plan.finish.reduction, [&](auto reducer) { function(element, reducer); });
  });
}

ORT_EXT_END_ISA
