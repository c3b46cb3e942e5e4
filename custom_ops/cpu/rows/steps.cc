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

template <class N, class Step>
void map_rows(float alpha, std::span<const Rows<N>> operands, int64_t repeat, int rows, N* out) {
  using V = VectorOf<N>;
  const Step step = {alpha};
  const Rows<N> x = operands.front(), y = operands[Step::kOperands > 1], z = operands.back();
  if constexpr (Step::kOperands == 1) {
    if (!x.is_packed) RowSteps<N>::concat(operands, rows, out);
    map_packed(step, x.is_packed ? x.at[0] : out, rows * x.width, out);
  } else if (repeat > 1) {
    for (int r = 0; r < rows; ++r) {
      const N *row = x.at[r], *narrow = y.at[r];
      for (int64_t column = 0; column < y.width; ++column, row += repeat, out += repeat) {
        const V right(narrow[column]);
        for_each_vector<V>(repeat, [&](auto at) HWY_ATTR { at.store(step(at.load(row), right, right), out); });
      }
    }
  } else {
    const bool are_packed = x.is_packed && y.is_packed && z.is_packed;
    const int64_t size = are_packed ? rows * x.width : x.width;
    for (int r = 0; r < (are_packed ? 1 : rows); ++r, out += size) {
      const N *first = x.at[r], *second = y.at[r], *third = z.at[r];
      for_each_vector<V>(size, [&](auto at) HWY_ATTR {
        at.store(step(at.load(first), at.load(second), at.load(third)), out);
      });
    }
  }
}

// Lane i of the result is the sum of the lanes of vector_at(first + i). They are asked for in order.
template <class V, int kCount = V::kLanes, class VectorAt>
HWY_INLINE V sum_each(VectorAt& vector_at, int first = 0) {
  if constexpr (kCount == 1) {
    return vector_at(first);
  } else {
    const typename V::Tag d;
    const V low = sum_each<V, kCount / 2>(vector_at, first);
    const V high = sum_each<V, kCount / 2>(vector_at, first + kCount / 2);
    return V(hn::ConcatEven(d, high.raw, low.raw)) + V(hn::ConcatOdd(d, high.raw, low.raw));
  }
}

// Sets out[i] to the sum of the lanes of vectors[i], for at most one vector of results.
template <class V, class N>
HWY_INLINE void store_sums(const V* vectors, int64_t count, N* out) {
  const auto vector_at = [&](int i) HWY_ATTR { return vectors[i]; };
  store_first(sum_each<V>(vector_at), out, count);
}

template <class N, bool kIsProduct>
void sum_groups(Rows<N> x, Rows<N> y, int64_t size, int rows, N* out) {
  using V = VectorOf<N>;
  V totals[V::kLanes];
  for (V& total : totals) total = V(0);
  int held = 0;
  for (int r = 0; r < rows; ++r) {
    for (const N *left = x.at[r], *right = y.at[r], *end = left + x.width; left < end; left += size, right += size) {
      V total(0);
      for_each_vector<V>(size, [&](auto at) HWY_ATTR {
        total = kIsProduct ? mul_add(at.load(left), at.load(right), total) : total + at.load(left);
      });
      totals[held] = total;
      if (++held < V::kLanes) continue;
      store_sums(totals, held, out);
      out += std::exchange(held, 0);
    }
  }
  if (held > 0) store_sums(totals, held, out);
}

}  // namespace

template <class N>
void RowSteps<N>::elementwise(int formula, float alpha, Operands operands, int64_t repeat, int rows, N* out) {
  using Loop = void (*)(float, Operands, int64_t, int, N*);
  static const auto& loops = *[] {
    auto* all = new std::vector<Loop>;
    for_each_step([&]<class Step>(Step) { all->push_back(map_rows<N, Step>); });
    return all;
  }();
  loops[formula](alpha, operands, repeat, rows, out);
}

template <class N>
void RowSteps<N>::concat(Operands operands, int rows, N* out) {
  for (int r = 0; r < rows; ++r) {
    for (const Rows<N>& x : operands) {
      convert(x.at[r], x.width, out);
      out += x.width;
    }
  }
}

template <class N>
void RowSteps<N>::repeat(Rows<N> x, int64_t times, int rows, N* out) {
  for (int r = 0; r < rows; ++r) {
    for (int64_t column = 0; column < x.width; ++column, out += times) fill(out, times, x.at[r][column]);
  }
}

template <class N>
void RowSteps<N>::sum(Operands operands, int64_t size, int rows, N* out) {
  (operands.size() == 2 ? sum_groups<N, true> : sum_groups<N, false>)(operands.front(), operands.back(), size, rows, out);
}

// Two passes, so that a large mean does not cancel the variance. As many rows as a vector has lanes
// share their horizontal sums, square roots and divisions.
template <class N>
void RowSteps<N>::layer_norm(Operands operands, N epsilon, int rows, N* out) {
  using V = VectorOf<N>;
  const Rows<N> x = operands[0];
  const N *scale = operands[1].at[0], *bias = operands[2].at[0];
  const int64_t width = x.width;
  V totals[V::kLanes];
  for (V& total : totals) total = V(0);
  const auto total_at = [&](int i) HWY_ATTR { return totals[i]; };
  for (int first = 0; first < rows; first += V::kLanes) {
    const int count = std::min(+V::kLanes, rows - first);
    alignas(kCacheLine) N means[V::kLanes], factors[V::kLanes];
    for (int r = 0; r < count; ++r) {
      const N* row = x.at[first + r];
      V total(0);
      for_each_vector<V>(width, [&](auto at) HWY_ATTR { total = total + at.load(row); });
      totals[r] = total;
    }
    store(sum_each<V>(total_at) / V(width), means);
    for (int r = 0; r < count; ++r) {
      const N* row = x.at[first + r];
      const V mean(means[r]);
      V total(0);
      for_each_vector<V>(width, [&](auto at) HWY_ATTR {
        const V deviation = at.load(row, mean) - mean;
        total = mul_add(deviation, deviation, total);
      });
      totals[r] = total;
    }
    store(V(1) / square_root(sum_each<V>(total_at) / V(width) + V(epsilon)), factors);
    for (int r = 0; r < count; ++r, out += width) {
      const N* row = x.at[first + r];
      const V mean(means[r]), factor(factors[r]);
      for_each_vector<V>(width, [&](auto at) HWY_ATTR {
        at.store(mul_add((at.load(row) - mean) * factor, at.load(scale), at.load(bias)), out);
      });
    }
  }
}

template <class N>
void RowSteps<N>::batch_norm(Operands operands, N epsilon, int rows, N* out) {
  using V = VectorOf<N>;
  const Rows<N> x = operands[0];
  for_each_vector<V>(x.width, [&](auto at) HWY_ATTR {
    const V bias = at.load(operands[2].at[0]), mean = at.load(operands[3].at[0]);
    const V factor = at.load(operands[1].at[0]) / square_root(at.load(operands[4].at[0]) + V(epsilon));
    for (int r = 0; r < rows; ++r) at.store(mul_add(at.load(x.at[r]) - mean, factor, bias), out + r * x.width);
  });
}

template struct RowSteps<float>;
template struct RowSteps<double>;

ORT_EXT_END_ISA
