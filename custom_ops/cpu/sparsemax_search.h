// Passes over Sparsemax's scores, and the search for the threshold that is built from them.
//
// The threshold of any subset of a row is at most the row's. So one pass keeps the few largest
// scores of each lane, and these are searched first. If the least of them are not above the result,
// neither is any score that was left out, and the row is not read again.
#pragma once

#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA

#include "math/sparsemax.inl"

template <class Reducer, bool kOneRow, class V>
HWY_INLINE V per_row(V v) {
  return kOneRow ? across_lanes<Reducer>(v) : v;
}

// The sum of term(step) over the steps, with an error that does not grow with `size`.
template <class V, class Term>
HWY_INLINE V accurate_sum(int64_t size, Term term) {
  constexpr int64_t kPlain = 8 * V::kLanes;
  CompensatedSum<V> sum;
  int64_t at = 0;
  for (; at + kPlain <= size; at += kPlain) {
    V part = term(Step<V, true>{at, V::kLanes});
#pragma GCC unroll 8
    for (int64_t i = V::kLanes; i < kPlain; i += V::kLanes) {
      part = part + term(Step<V, true>{at + i, V::kLanes});
    }
    sum += part;
  }
  V rest(0);
  for_each_vector<V>(size - at, [&](auto step) HWY_ATTR {
    step.at += at;
    rest = rest + term(step);
  });
  return sum.total + (rest - sum.error);
}

inline constexpr int kLeaders = 3;

// The largest scores of each lane, in descending order. A NaN makes the first infinite.
template <class V>
struct Leaders {
  V ranks[kLeaders];
  V sum;  // Of all the scores.

  template <class T>
  HWY_INLINE Leaders(const T* x, int64_t size) : sum(0) {
    for (V& rank : ranks) rank = Maximum::identity<V>();
    auto nan = V::first(0);
    int64_t at = 0;
    for (; at + 2 * V::kLanes <= size; at += 2 * V::kLanes) {
      const V a = in_register(load<V>(x + at).raw),
              b = in_register(load<V>(x + at + V::kLanes).raw);
      insert(a), insert(b);
      sum = sum + (a + b);
      nan = nan | either_is_nan(a, b);
    }
    for_each_vector<V>(size - at, [&](auto step) HWY_ATTR {
      const V a = step.load(x + at, Maximum::identity<V>());
      insert(a);
      sum = sum + step.load(x + at);
      nan = nan | is_nan(a);
    });
    ranks[0] = select(nan, V(kInfinity<Lane<V>>), ranks[0]);
  }

  HWY_INLINE void insert(V score) {
    for (V& rank : ranks) {
      const V beaten = at_most(score, rank);
      rank = at_least(score, rank);
      score = beaten;
    }
  }

  // Of these scores alone, when each lane is a row.
  HWY_INLINE V threshold(V top) const {
    V total(-1), t(-1);
    for (int i = 1; i < kLeaders; ++i) {
      total = total + (ranks[i] - top);
      t = at_least(t, total / V(i + 1));
    }
    return t;
  }
};

// In each lane, of the scores x - top.
template <class V, class T>
HWY_INLINE Excess<V> measure(const T* x, int64_t size, V top, V t) {
  V count(0), smallest(1);
  const V total = accurate_sum<V>(size, [&](auto step) HWY_ATTR {
    const V excess = step.load(x, Maximum::identity<V>()) - top - t;
    const auto above = excess > V(0);
    count = select(above, count + V(1), count);
    smallest = select(above, at_most(smallest, excess), smallest);
    return select(above, excess, V(0));
  });
  return {total, count, smallest};
}

template <class V>
HWY_INLINE Excess<V> over_all_lanes(Excess<V> each) {
  return {across_lanes<Sum>(each.total), across_lanes<Sum>(each.count),
          across_lanes<Minimum>(each.smallest)};
}

// Raises t to the threshold in the lanes that are `open`. excess_at(t, open) makes one pass.
template <class V, class Open, class Pass>
HWY_INLINE V search(V t, Open open, Pass excess_at) {
  while (any(open)) {
    V next = t;
    const auto done = advance_threshold(next, excess_at(t, open));
    t = select(open, next, t);
    open = open & !done;
  }
  return t;
}

// The maximum and the threshold below it, for each lane of a tile.
template <class V>
struct LaneThresholds {
  V top, t;

  LaneThresholds(const Lane<V>* tile, int64_t size) {
    const Leaders<V> leaders(tile, size);
    top = usable_maximum(leaders.ranks[0]);
    t = leaders.threshold(top);
    t = search(t, leaders.ranks[kLeaders - 1] - top > t,
               [&](V trial, auto) HWY_ATTR { return measure(tile, size, top, trial); });
  }
};

ORT_EXT_END_ISA
