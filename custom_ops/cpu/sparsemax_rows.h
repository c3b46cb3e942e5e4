// Sparsemax and its gradient on contiguous memory. With kOneRow that is a row. Without, it is a
// tile of whole vectors, in which each lane is a row of its own.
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
  for (int64_t at = 0; at < size; at += kPlain) {
    V part(0);
    for_each_vector<V>(std::min(kPlain, size - at), [&](auto step) HWY_ATTR {
      step.at += at;
      part = part + term(step);
    });
    if (size <= kPlain) return part;
    sum += part;
  }
  return sum.total;
}

template <class T, bool kOneRow>
struct Projection {
  using Number = Compute<T>;
  using V = VectorOf<T>;
  static constexpr size_t kInputs = 1;
  static constexpr int64_t kCandidates = 4096;

  static void apply(std::array<const T*, kInputs> inputs, int64_t size, T* y) {
    const T* x = inputs[0];
    const V top = usable_maximum(maximum(x, size));
    const V t = kOneRow ? threshold_of_row(x, size, top) : threshold_of_lanes(x, size, top);
    for_each_vector<V>(
        size, [&](auto step) HWY_ATTR { step.store(at_least(step.load(x) - top - t, V(0)), y); });
  }

 private:
  HWY_INLINE static V maximum(const T* x, int64_t size) {
    V top = Maximum::identity<V>();
    int64_t at = 0;
    for (; at + 4 * V::kLanes <= size; at += 4 * V::kLanes) {
      const auto pair = [&](int k) HWY_ATTR {
        return Maximum::combine(load<V>(x + at + k * V::kLanes),
                                load<V>(x + at + (k + 1) * V::kLanes));
      };
      top = Maximum::combine(top, Maximum::combine(pair(0), pair(2)));
    }
    for_each_vector<V>(size - at, [&](auto step) HWY_ATTR {
      top = Maximum::combine(top, step.load(x + at, top));
    });
    return per_row<Maximum, kOneRow>(top);
  }

  template <class Score>
  HWY_INLINE static Excess<V> measure(const Score* x, int64_t size, V top, V t) {
    V count(0), smallest(1);
    const V total = accurate_sum<V>(size, [&](auto step) HWY_ATTR {
      const V excess = step.load(x, Maximum::identity<V>()) - top - t;
      const auto above = excess > V(0);
      count = select(above, count + V(1), count);
      smallest = select(above, at_most(smallest, excess), smallest);
      return select(above, excess, V(0));
    });
    return {per_row<Sum, kOneRow>(total), per_row<Sum, kOneRow>(count),
            per_row<Minimum, kOneRow>(smallest)};
  }

  // Returns how many scores exceed t. They are in `kept`, shifted, if no more than kCandidates.
  template <class Score>
  HWY_INLINE static int64_t keep_above(const Score* x, int64_t size, V top, V t, Number* kept) {
    int64_t count = 0;
    for_each_vector<V>(size, [&](auto step) HWY_ATTR {
      const V z = step.load(x, Maximum::identity<V>()) - top;
      const auto above = z > t;
      store(V(hn::Compress(z.raw, above.raw)), kept + std::min(count, kCandidates));
      count += above.count();
    });
    return count;
  }

  HWY_INLINE static V threshold_of_row(const T* x, int64_t size, V top) {
    alignas(kCacheLine) Number kept[kCandidates + V::kLanes];
    V t(-1);
    int64_t count = keep_above(x, size, top, t, kept);
    if (count > kCandidates) {
      for (bool fit = false; !fit;) {
        const Excess<V> excess = measure(x, size, top, t);
        fit = excess.count.lane0() <= kCandidates;
        if (any(advance_threshold(t, excess))) return t;
      }
      count = keep_above(x, size, top, t, kept);
    }
    while (!any(advance_threshold(t, measure(kept, count, V(0), t)))) {
      if (count > 2 * V::kLanes) count = keep_above(kept, count, V(0), t, kept);
    }
    return t;
  }

  HWY_INLINE static V threshold_of_lanes(const T* x, int64_t size, V top) {
    V t(-1);
    for (auto done = V::first(0); done.count() < V::kLanes;) {
      V next = t;
      const auto now_done = advance_threshold(next, measure(x, size, top, t));
      t = select(done, t, next);
      done = done | now_done;
    }
    return t;
  }
};

template <class T, bool kOneRow>
struct ProjectionGradient {
  using V = VectorOf<T>;
  static constexpr size_t kInputs = 2;

  static void apply(std::array<const T*, kInputs> inputs, int64_t size, T* dx) {
    const T *dy = inputs[0], *y = inputs[1];
    V mean = mean_on_support(dy, y, size, V(1));
    const auto finite = magnitude(mean) < V(kInfinity<Compute<T>>);
    if (finite.count() < V::kLanes) {  // Perhaps only the sum overflowed.
      mean = select(finite, mean, mean_on_support(dy, y, size, V(0x1p-40)) * V(0x1p40));
    }
    for_each_vector<V>(size, [&](auto step) HWY_ATTR {
      step.store(sparsemax_slope(step.load(dy), step.load(y), mean), dx);
    });
  }

 private:
  HWY_INLINE static V mean_on_support(const T* dy, const T* y, int64_t size, V scale) {
    V count(0);
    const V total = accurate_sum<V>(size, [&](auto step) HWY_ATTR {
      const auto support = step.load(y) > V(0);
      count = select(support, count + V(1), count);
      return select(support, step.load(dy) * scale, V(0));
    });
    return per_row<Sum, kOneRow>(total) / at_least(per_row<Sum, kOneRow>(count), V(1));
  }
};

ORT_EXT_END_ISA
