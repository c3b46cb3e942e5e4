// Sparsemax and its gradient on contiguous memory, in two layouts: `rows` lie one after another,
// and a `tile` is whole vectors in which each lane is a row of its own.
#pragma once

#include "core/context.h"
#include "cpu/sparsemax_search.h"

ORT_EXT_BEGIN_ISA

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

  static void rows(std::array<const T*, kInputs> inputs, int64_t count, int64_t length,
                   int64_t pitch, T* out) {
    const int64_t together = std::clamp<int64_t>(kGroupBytes / (length * sizeof(T)), 1, V::kLanes);
    for (int64_t r = 0; r < count; r += together) {
      const T* x = inputs[0] + r * pitch;
      together == 1 ? long_row(x, length, out + r * pitch, nullptr)
                    : group(x, std::min(together, count - r), length, pitch, out + r * pitch);
    }
  }

  static void tile(std::array<const T*, kInputs> inputs, int64_t size, T* out) {
    const LaneThresholds<V> found(inputs[0], size);
    project(inputs[0], size, found.top, found.t, out);
  }

  // Each chunk has leaders of its own, and only a chunk with too many high scores is read again.
  // The chunks are shared among `threads`, unless that is null.
  static void long_row(const T* x, int64_t length, T* out, Context* threads) {
    const int64_t chunk = round_up(std::max(divide_up(length, kMaxChunks), kLeastChunk), V::kLanes);
    const int64_t chunks = divide_up(length, chunk);
    const auto size_of_chunk = [&](int64_t c) { return std::min(chunk, length - c * chunk); };
    const auto for_each = [&](int64_t count, auto body) HWY_ATTR {
      const auto range = [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t i = begin; i < end; ++i) body(i);
      };
      threads ? threads->parallel_for_ranges(count, divide_up(kTaskScores, chunk), range)
              : range(0, count);
    };

    alignas(kCacheLine) Number leaders[kMaxChunks * kKept];
    for_each(chunks, [&](int64_t c) HWY_ATTR {
      keep_leaders(x + c * chunk, size_of_chunk(c), leaders + c * kKept);
    });
    const V top =
        usable_maximum(across_lanes<Maximum>(Leaders<V>(leaders, chunks * kKept).ranks[0]));
    V t = search(V(-1), !is_nan(top), [&](V trial, auto) HWY_ATTR {
      return over_all_lanes(measure(leaders, chunks * kKept, top, trial));
    });

    int64_t crowded[kMaxChunks], count = 0;
    for (int64_t c = 0; c < chunks; ++c) {
      if (!any(load<V>(leaders + (c + 1) * kKept - V::kLanes) - top > t)) continue;
      crowded[count++] = c;
      fill(leaders + c * kKept, kKept, -kInfinity<Number>);
    }
    t = search(t, V::first(count > 0 ? V::kLanes : 0), [&](V trial, auto) HWY_ATTR {
      Excess<Number> parts[kMaxChunks];
      for_each(count, [&](int64_t i) HWY_ATTR {
        parts[i] = measure_row(x + crowded[i] * chunk, size_of_chunk(crowded[i]), top, trial);
      });
      Excess<V> whole = over_all_lanes(measure(leaders, chunks * kKept, top, trial));
      CompensatedSum<V> total;
      for (const Excess<Number>& part : std::span(parts, count)) {
        total += V(part.total);
        whole.count = whole.count + V(part.count);
        whole.smallest = at_most(whole.smallest, V(part.smallest));
      }
      return Excess<V>{whole.total + total.total, whole.count, whole.smallest};
    });
    for_each(chunks, [&](int64_t c) HWY_ATTR {
      project(x + c * chunk, size_of_chunk(c), top, t, out + c * chunk);
    });
  }

 private:
  static constexpr int64_t kKept = kLeaders * V::kLanes;
  static constexpr int64_t kGroupBytes = 128 << 10;
  static constexpr int64_t kLeastChunk = 256 * V::kLanes, kMaxChunks = 256, kTaskScores = 64 << 10;

  // One row's search is a chain of slow steps, on few scores. So rows are searched together, one
  // to a lane.
  static void group(const T* x, int64_t count, int64_t length, int64_t pitch, T* out) {
    alignas(kCacheLine) Number leaders[V::kLanes * kKept], tile[kKept * V::kLanes];
    V sums[V::kLanes];
    for (int64_t r = 0; r < count; ++r)
      sums[r] = keep_leaders(x + r * pitch, length, leaders + r * kKept);
    const int64_t kept = std::clamp<int64_t>(length, 1, kKept);
    for (int64_t at = 0; at < kept; at += V::kLanes) {
      rows_to_tile<V>(
          [&](int64_t r)
              HWY_ATTR { return load<V>(leaders + std::min(r, count - 1) * kKept + at); },
          tile + at * V::kLanes);
    }
    const LaneThresholds<V> found(tile, kept * V::kLanes);

    auto crowded = V::first(0);
    for (int64_t i = kKept - V::kLanes; i < kKept && length > kKept; ++i) {
      crowded = crowded | (load<V>(tile + i * V::kLanes) - found.top > found.t);
    }
    Number tops[V::kLanes], ts[V::kLanes];
    store(found.top, tops);
    V t = found.t;
    if (any(crowded)) {
      Number totals[V::kLanes] = {};
      for (int64_t r = 0; r < count; ++r) totals[r] = across_lanes<Sum>(sums[r]).lane0();
      t = at_least(t, below_mean(load<V>(totals), length, found.top));
    }
    t = search(t, crowded & V::first(count), [&](V trial, auto open) HWY_ATTR {
      Number totals[V::kLanes] = {}, counts[V::kLanes] = {}, smallest[V::kLanes] = {};
      store(trial, ts);
      for (uint64_t rest = hn::BitsFromMask(typename V::Tag(), open.raw); rest; rest &= rest - 1) {
        const int r = std::countr_zero(rest);
        const Excess<Number> row = measure_row(x + r * pitch, length, V(tops[r]), V(ts[r]));
        totals[r] = row.total, counts[r] = row.count, smallest[r] = row.smallest;
      }
      return Excess<V>{load<V>(totals), load<V>(counts), load<V>(smallest)};
    });
    store(t, ts);
    for (int64_t r = 0; r < count; ++r) {
      project(x + r * pitch, length, V(tops[r]), V(ts[r]), out + r * pitch);
    }
  }

  HWY_INLINE static V keep_leaders(const T* x, int64_t size, Number* kept) {
    const Leaders<V> leaders(x, size);
    for (int i = 0; i < kLeaders; ++i) store(leaders.ranks[i], kept + i * V::kLanes);
    return leaders.sum;
  }

  // The threshold if every score is in the support, less all that rounding can have added to `sum`.
  // It is NaN if that has overflowed.
  HWY_INLINE static V below_mean(V sum, int64_t length, V top) {
    const V t = (sum - V(1)) / V(length) - top;
    const V error = V((length / V::kLanes + 16) * std::numeric_limits<Number>::epsilon());
    return t - (magnitude(top) + magnitude(t)) * error;
  }

  static Excess<Number> measure_row(const T* x, int64_t size, V top, V t) {
    const Excess<V> excess = over_all_lanes(measure(x, size, top, t));
    return {excess.total.lane0(), excess.count.lane0(), excess.smallest.lane0()};
  }

  HWY_INLINE static void project(const T* x, int64_t size, V top, V t, T* y) {
    for_each_vector<V>(
        size, [&](auto step) HWY_ATTR { step.store(at_least(step.load(x) - top - t, V(0)), y); });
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
