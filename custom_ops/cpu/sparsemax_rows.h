// Sparsemax and its gradient on contiguous memory, in two layouts: `rows` lie one after another,
// and a `tile` is whole vectors in which each lane is a row of its own.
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

// Writes a square of a tile: row(lane) gives the vector that goes down that lane.
template <class V, class Row>
HWY_INLINE void rows_to_tile(Row row, Lane<V>* tile) {
  V square[V::kLanes];
#pragma GCC unroll 16
  for (int lane = 0; lane < V::kLanes; ++lane) square[lane] = row(lane);
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < V::kLanes; ++i) store(square[i], tile + i * V::kLanes);
}

template <class T>
class Projection {
 public:
  using Number = Compute<T>;
  using V = VectorOf<T>;
  static constexpr size_t kInputs = 1;

  // One row's search is a chain of slow steps, on few scores. So rows are searched together, one
  // to a lane, once each is down to its few candidates.
  static void rows(std::array<const T*, kInputs> inputs, int64_t count, int64_t length,
                   int64_t pitch, T* out) {
    const int64_t together = std::clamp<int64_t>(kGroupBytes / (length * sizeof(T)), 1, V::kLanes);
    for (int64_t first = 0; first < count; first += together) {
      const int64_t size = std::min(together, count - first);
      const T* x = inputs[0] + first * pitch;
      alignas(kCacheLine) Number kept[V::kLanes * kFew + kCandidates + V::kLanes];
      Number tops[V::kLanes], starts[V::kLanes] = {};
      int64_t counts[V::kLanes] = {};
      for (int64_t r = 0; r < size; ++r) tops[r] = maximum<true>(x + r * pitch, length).lane0();
      for (int64_t r = 0; r < size; ++r) {
        V t(-1);
        counts[r] = narrow_down(x + r * pitch, length, V(tops[r]), t, kept + r * kFew);
        starts[r] = t.lane0();
      }

      alignas(kCacheLine) Number tile[kFew * V::kLanes];
      const int64_t most = *std::ranges::max_element(counts);
      for (int64_t at = 0; at < most; at += V::kLanes) {
        const auto candidates = [&](int r) HWY_ATTR {
          const auto used = V::first(std::max<int64_t>(counts[r] - at, 0));
          return select(used, load<V>(kept + r * kFew + at), Maximum::identity<V>());
        };
        rows_to_tile<V>(candidates, tile + at * V::kLanes);
      }
      store(search_lanes(tile, most * V::kLanes, V(0), load<V>(starts)), starts);
      for (int64_t r = 0; r < size; ++r) {
        project(x + r * pitch, length, V(tops[r]), V(starts[r]), out + (first + r) * pitch);
      }
    }
  }

  static void tile(std::array<const T*, kInputs> inputs, int64_t size, T* out) {
    const V top = maximum<false>(inputs[0], size);
    project(inputs[0], size, top, search_lanes(inputs[0], size, top, V(-1)), out);
  }

 private:
  static constexpr int64_t kFew = 48, kCandidates = 4096;
  static constexpr int64_t kGroupBytes = 128 << 10;

  HWY_INLINE static void project(const T* x, int64_t size, V top, V t, T* y) {
    for_each_vector<V>(
        size, [&](auto step) HWY_ATTR { step.store(at_least(step.load(x) - top - t, V(0)), y); });
  }

  template <bool kOneRow>
  HWY_INLINE static V maximum(const T* x, int64_t size) {
    V top = Maximum::identity<V>();
    auto nan = V::first(0);
    int64_t at = 0;
    for (; at + 2 * V::kLanes <= size; at += 2 * V::kLanes) {
      const V a = load<V>(x + at), b = load<V>(x + at + V::kLanes);
      top = at_least(top, at_least(a, b));
      nan = nan | either_is_nan(a, b);
    }
    for_each_vector<V>(size - at, [&](auto step) HWY_ATTR {
      const V a = step.load(x + at, top);
      top = at_least(top, a);
      nan = nan | is_nan(a);
    });
    top = select(nan, V(kInfinity<Number>), top);
    return usable_maximum(kOneRow ? V(hn::MaxOfLanes(typename V::Tag(), top.raw)) : top);
  }

  template <bool kOneRow, class Score>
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

  // Raises t until at most kFew scores exceed it, and returns how many; or 0, if t is the answer.
  HWY_INLINE static int64_t narrow_down(const T* x, int64_t size, V top, V& t, Number* kept) {
    int64_t count = keep_above(x, size, top, t, kept);
    if (count > kCandidates) {
      for (bool fit = false; !fit;) {
        const Excess<V> excess = measure<true>(x, size, top, t);
        fit = excess.count.lane0() <= kCandidates;
        if (any(advance_threshold(t, excess))) return 0;
      }
      count = keep_above(x, size, top, t, kept);
    }
    while (count > kFew) {
      if (any(advance_threshold(t, measure<true>(kept, count, V(0), t)))) return 0;
      count = keep_above(kept, count, V(0), t, kept);
    }
    return count;
  }

  // A lane with no score above its t keeps it.
  HWY_INLINE static V search_lanes(const Number* x, int64_t size, V top, V t) {
    for (auto done = V::first(0); done.count() < V::kLanes;) {
      V next = t;
      const auto now_done = advance_threshold(next, measure<false>(x, size, top, t));
      t = select(done, t, next);
      done = done | now_done;
    }
    return t;
  }
};

template <class T>
class ProjectionGradient {
 public:
  using V = VectorOf<T>;
  static constexpr size_t kInputs = 2;

  static void rows(std::array<const T*, kInputs> inputs, int64_t count, int64_t length,
                   int64_t pitch, T* out) {
    for (int64_t at = 0; at < count * pitch; at += pitch) {
      apply<true>(inputs[0] + at, inputs[1] + at, length, out + at);
    }
  }

  static void tile(std::array<const T*, kInputs> inputs, int64_t size, T* out) {
    apply<false>(inputs[0], inputs[1], size, out);
  }

 private:
  template <bool kOneRow>
  static void apply(const T* dy, const T* y, int64_t size, T* dx) {
    V mean = mean_on_support<kOneRow>(dy, y, size, V(1));
    const auto finite = magnitude(mean) < V(kInfinity<Compute<T>>);
    if (finite.count() < V::kLanes) {  // Perhaps only the sum overflowed.
      mean = select(finite, mean, mean_on_support<kOneRow>(dy, y, size, V(0x1p-40)) * V(0x1p40));
    }
    for_each_vector<V>(size, [&](auto step) HWY_ATTR {
      step.store(sparsemax_slope(step.load(dy), step.load(y), mean), dx);
    });
  }

  template <bool kOneRow>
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
