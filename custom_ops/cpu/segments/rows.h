// Small loops over rows that every strategy uses.
#pragma once

#include "cpu/segments/blocks.h"

ORT_EXT_BEGIN_ISA

// Wider rows are cut into panels of this many columns, so that a row's totals fit the stack.
inline constexpr int kPanel = 512;
inline constexpr int kBufferElements = 4096;

// A longer chain of float additions drifts too far.
inline constexpr int64_t kMaxChain = 16 << 10;

struct Columns {
  int64_t begin, count;

  static Columns panel(int64_t index, int64_t width) {
    return {index * kPanel, std::min<int64_t>(kPanel, width - index * kPanel)};
  }
};

template <class T, class Reducer>
inline constexpr bool kIsFloatSum = std::is_same_v<Reducer, Sum> && !std::is_integral_v<T>;

// What models use most earns more specialized loops than the rest. They are slow to compile, and
// few CPUs are left that have only SSE2.
template <class T, class Reducer>
inline constexpr bool kIsFavoured = kIsFloatSum<T, Reducer> && HWY_TARGET != HWY_SSE2;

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

// Calls function(T{}, Reducer{}). Products have a loop of their own.
template <class Function>
void visit_type_and_reducer(const SegmentPlan& plan, Function function) {
  SegmentTypes::visit(plan.type, [&](auto element) {
    visit_reducer(plan.finish.reduction, [&]<class Reducer>(Reducer reducer) {
      if constexpr (!std::is_same_v<Reducer, Product>) function(element, reducer);
    });
  });
}

ORT_EXT_END_ISA
