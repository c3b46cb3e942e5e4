#include "cpu/rows/steps.h"

#include <utility>
#include <vector>

#include "cpu/bundle.h"

ORT_EXT_BEGIN_ISA
namespace {

// clang-format off
#include "math/activations.inl"
#include "math/steps.inl"
// clang-format on

// A step of one operand takes packed elements, a bundle at a time.
template <class N, class Step>
void map_packed(Step step, const N* in, int64_t size, N* out) {
  using V = VectorOf<N>;
  constexpr int64_t kSize = kBundleSize * V::kLanes;
  alignas(kCacheLine) N tail[kSize];
  for (int64_t at = 0; at < size; at += kSize) {
    const N* from = in + at;
    N* to = out + at;
    if (size - at < kSize) [[unlikely]] {
      fill(tail, kSize, 1);
      convert(from, size - at, tail);
      from = to = tail;
    }
    Bundle<N> x;
#pragma GCC unroll 4
    for (size_t i = 0; i < kBundleSize; ++i) x.parts[i] = load<V>(from + i * V::kLanes);
    x = step(x, x, x);
#pragma GCC unroll 4
    for (size_t i = 0; i < kBundleSize; ++i) store(x.parts[i], to + i * V::kLanes);
  }
  convert(tail, size % kSize, out + size - size % kSize);
}

// Copies a run of each row of `x` to rows that are `width` apart.
template <class N>
void copy_columns(Rows<N> x, ColumnRun run, int rows, N* __restrict out, int64_t width) {
  if (run.stride == 1 && run.count > 4) {
    for (int r = 0; r < rows; ++r) convert(x.at[r] + run.first, run.count, out + r * width);
  } else if (run.stride == 0 && run.count > 4) {
    for (int r = 0; r < rows; ++r) fill(out + r * width, run.count, x.at[r][run.first]);
  } else if (run.count > 4) {
    for (int r = 0; r < rows; ++r) {
      const N* from = x.at[r] + run.first;
      for (int64_t i = 0; i < run.count; ++i) out[r * width + i] = from[i * run.stride];
    }
  } else {
    for (int64_t i = 0; i < run.count; ++i) {
      for (int r = 0; r < rows; ++r) out[r * width + i] = x.at[r][run.first + i * run.stride];
    }
  }
}

// An Add and the activation after it, in one pass.
template <class Activation>
struct AddThen {
  static constexpr int kOperands = 2;
  float alpha;

  template <class V>
  HWY_INLINE V operator()(V x, V y, V) const {
    return Activation{alpha}(x + y, x, x);
  }
};

template <class Step>
constexpr bool kIsCommon =
    std::is_same_v<Step, AddStep> || std::is_same_v<Step, SubStep> || std::is_same_v<Step, MulStep>;
template <class Activation>
constexpr bool kIsCommon<AddThen<Activation>> = true;

// Each column of the second operand stands for `repeat` columns.
template <class N, class Step>
void map_rows(float alpha, std::span<const Rows<N>> operands, int64_t repeat, int rows, N* out,
              Prefetches& prefetches) {
  using V = VectorOf<N>;
  const Step step = {alpha};
  const Rows<N> x = operands.front(), y = operands[Step::kOperands > 1], z = operands.back();
  if constexpr (Step::kOperands == 1) {
    if (!x.is_packed) RowSteps<N>::concat(operands, rows, out);
    map_packed(step, x.is_packed ? x.at[0] : out, rows * x.width, out);
  } else if (repeat > 1) {
    const Upcoming ahead = prefetches.take();
    for (int r = 0; r < rows; ++r) {
      ahead.fetch(r);
      const N *row = x.at[r], *narrow = y.at[r];
      for (int64_t column = 0; column < y.width; ++column, row += repeat, out += repeat) {
        const V right(narrow[column]);
        for_each_vector<V>(
            repeat, [&](auto at) HWY_ATTR { at.store(step(at.load(row), right, right), out); });
      }
    }
  } else {
    const bool is_one_row = x.is_packed && y.is_packed && z.is_packed &&
                            (x.width % V::kLanes || !prefetches.are_wanted());
    const Upcoming ahead = is_one_row ? Upcoming{} : prefetches.take();
    const auto map = [=](auto size) HWY_ATTR {
      for (int r = 0; r < (is_one_row ? 1 : rows); ++r) {
        ahead.fetch(r);
        const N *first = x.at[r], *second = y.at[r], *third = z.at[r];
        for_each_vector<V>(size, [&](auto at) HWY_ATTR {
          at.store(step(at.load(first), at.load(second), at.load(third)), out + r * size);
        });
      }
    };
    const int64_t size = is_one_row ? rows * x.width : x.width;
    if constexpr (kIsCommon<Step>) {
      with_known_size<N>(size, map);
    } else {
      map(size);
    }
  }
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <class V, int kCount = V::kLanes>
HWY_INLINE V sum_each(const V* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const typename V::Tag d;
    const auto low = sum_each<V, kCount / 2>(vectors).raw;
    const auto high = sum_each<V, kCount / 2>(vectors + kCount / 2).raw;
    // AVX2 shuffles quickly only within each half of a vector.
    if constexpr (HWY_MAX_BYTES != 32) {
      return V(hn::ConcatEven(d, high, low)) + V(hn::ConcatOdd(d, high, low));
    } else if constexpr (kCount < V::kLanes) {
      return hn::PairwiseAdd128(d, low, high);
    } else {
      return V(hn::ConcatLowerLower(d, high, low)) + V(hn::ConcatUpperUpper(d, high, low));
    }
  }
}

// Narrow groups have no vector of their own to fill.
template <class N>
void sum_narrow_groups(Rows<N> x, const Rows<N>* y, int64_t size, int rows, N* out) {
  for (int r = 0; r < rows; ++r) {
    for (int64_t first = 0; first < x.width; first += size) {
      N total = 0;
      for (int64_t i = first; i < first + size; ++i)
        total += y ? x.at[r][i] * y->at[r][i] : x.at[r][i];
      *out++ = total;
    }
  }
}

template <class N, bool kIsProduct, class Size>
HWY_NOINLINE void sum_groups(Rows<N> x, Rows<N> y, Size size, int rows, N* out, Upcoming ahead) {
  using V = VectorOf<N>;
  // Enough that their stores have landed before they are summed.
  constexpr int kHeld = 8 * V::kLanes;
  V totals[kHeld];
  int held = 0;
  const auto flush = [&]() HWY_ATTR {
    for (int i = held; i % V::kLanes != 0; ++i) totals[i] = V(0);
    for_each_vector<V>(held, [&](auto at) HWY_ATTR { at.store(sum_each(totals + at.at), out); });
    out += std::exchange(held, 0);
  };
  for (int r = 0; r < rows; ++r) {
    ahead.fetch(r);
    for (const N *left = x.at[r], *right = y.at[r], *end = left + x.width; left < end;
         left += size, right += size) {
      V total(0);
      for_each_vector<V>(size, [&](auto at) HWY_ATTR {
        total = kIsProduct ? mul_add(at.load(left), at.load(right), total) : total + at.load(left);
      });
      totals[held] = total;
      if (HWY_UNLIKELY(++held == kHeld)) flush();
    }
  }
  flush();
}

// Two passes, so that a large mean does not cancel the variance. As many rows as a vector has lanes
// share their horizontal sums, square roots and divisions.
template <class N, class Size>
HWY_NOINLINE void normalize_rows(const N* const* x, const N* scale, const N* bias, Size width,
                                 N epsilon, int rows, N* out, Upcoming ahead) {
  using V = VectorOf<N>;
  alignas(kCacheLine) N means[kMaxTileRows], factors[kMaxTileRows];
  const auto average = [&](N* to, auto add) HWY_ATTR {
    for (int first = 0; first < rows; first += V::kLanes) {
      V totals[V::kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < V::kLanes; ++i) {
        const int r = std::min(first + i, rows - 1);
        V total(0);
        for_each_vector<V>(width, [&](auto at) HWY_ATTR { total = add(total, at, r); });
        totals[i] = total;
      }
      store(sum_each(totals) / V(+width), to + first);
    }
  };
  average(means, [&](V total, auto at, int r) HWY_ATTR { return total + at.load(x[r]); });
  average(factors, [&](V total, auto at, int r) HWY_ATTR {
    const V mean(means[r]), deviation = at.load(x[r], mean) - mean;
    return mul_add(deviation, deviation, total);
  });
  for (int first = 0; first < rows; first += V::kLanes) {
    store(V(1) / square_root(load<V>(factors + first) + V(epsilon)), factors + first);
  }
  for (int r = 0; r < rows; ++r, out += width) {
    ahead.fetch(r);
    const N* row = x[r];
    const V mean(means[r]), factor(factors[r]);
    for_each_vector<V>(width, [&](auto at) HWY_ATTR {
      at.store(mul_add((at.load(row) - mean) * factor, at.load(scale), at.load(bias)), out);
    });
  }
}

}  // namespace

template <class N>
void RowSteps<N>::elementwise(const Instruction& instruction, float alpha, Operands operands,
                              int rows, N* out, Prefetches& ahead) {
  using Loop = void (*)(float, Operands, int64_t, int, N*, Prefetches&);
  static const auto& loops = *[] {
    auto* all = new std::vector<std::array<Loop, 2>>;
    for_each_step([&]<class Step>(Step) {
      all->push_back({map_rows<N, Step>});
      if constexpr (kCanFollowAdd<Step>) all->back()[1] = map_rows<N, AddThen<Step>>;
    });
    return all;
  }();
  loops[instruction.formula][instruction.adds_first](alpha, operands, instruction.repeat, rows, out,
                                                     ahead);
}

template <class N>
void RowSteps<N>::concat(Operands operands, int rows, N* out) {
  int64_t width = 0;
  for (const Rows<N>& x : operands) width += x.width;
  for (const Rows<N>& x : operands)
    copy_columns(x, {0, x.width, 1}, rows, std::exchange(out, out + x.width), width);
}

template <class N>
void RowSteps<N>::take(Rows<N> x, const Statement& take, int rows, N* out) {
  for (const ColumnRun run : take.runs) {
    copy_columns(x, run, rows, std::exchange(out, out + run.count), take.width);
  }
}

template <class N>
void RowSteps<N>::repeat(Rows<N> x, int64_t times, int rows, N* out) {
  using V = VectorOf<N>;
  const N* end = out + rows * x.width * times;
  for (int r = 0; r < rows; ++r) {
    for (int64_t column = 0; column < x.width; ++column, out += times) {
      // A whole vector is quicker to store, and what follows overwrites its excess.
      const bool fits = times <= V::kLanes && end - out >= V::kLanes;
      fits ? store(V(x.at[r][column]), out) : fill(out, times, x.at[r][column]);
    }
  }
}

template <class N>
void RowSteps<N>::sum(Operands operands, int64_t size, int rows, N* out, Prefetches& ahead) {
  const Rows<N> x = operands.front(), y = operands.back();
  if (size < 4) return sum_narrow_groups(x, operands.size() == 2 ? &y : nullptr, size, rows, out);
  if (operands.size() == 1) return sum_groups<N, false>(x, y, size, rows, out, ahead.take());
  with_known_size<N>(
      size, [&](auto known) { sum_groups<N, true>(x, y, known, rows, out, ahead.take()); });
}

template <class N>
void RowSteps<N>::max(Rows<N> x, int64_t size, int rows, N* out) {
  using V = VectorOf<N>;
  for (int r = 0; r < rows; ++r) {
    for (const N *group = x.at[r], *end = group + x.width; group < end; group += size) {
      V peak = Maximum::identity<V>();
      for_each_vector<V>(
          size, [&](auto at) HWY_ATTR { peak = Maximum::combine(peak, at.load(group, peak)); });
      *out++ = across_lanes<Maximum>(peak).lane0();
    }
  }
}

template <class N>
void RowSteps<N>::layer_norm(Operands operands, N epsilon, int rows, N* out, Prefetches& ahead) {
  with_known_size<N>(operands[0].width, [&](auto width) {
    normalize_rows(operands[0].at, operands[1].at[0], operands[2].at[0], width, epsilon, rows, out,
                   ahead.take());
  });
}

template <class N>
void RowSteps<N>::batch_norm(Operands operands, N epsilon, int rows, N* out) {
  using V = VectorOf<N>;
  const Rows<N> x = operands[0];
  for_each_vector<V>(x.width, [&](auto at) HWY_ATTR {
    const V bias = at.load(operands[2].at[0]), mean = at.load(operands[3].at[0]);
    const V factor =
        at.load(operands[1].at[0]) / square_root(at.load(operands[4].at[0]) + V(epsilon));
    for (int r = 0; r < rows; ++r)
      at.store(mul_add(at.load(x.at[r]) - mean, factor, bias), out + r * x.width);
  });
}

template struct RowSteps<float>;
template struct RowSteps<double>;

ORT_EXT_END_ISA
