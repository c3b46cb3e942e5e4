// The steps that work down the rows of a tile, which come in order of segment.
#pragma once

#include "cpu/rows/tile.h"

ORT_EXT_BEGIN_ISA

inline constexpr int kMaxTileRows = 4 * kRowStep;

// Run r is rows [start[r], start[r + 1]), all of one segment.
struct Runs {
  int count;
  int start[kMaxTileRows + 1];
  int64_t segment[kMaxTileRows];
  int64_t rows_before;  // Those of the first run's segment that earlier tiles held.
  bool last_goes_on;

  bool resumes(int run) const { return run == 0 && rows_before > 0; }
  bool ends(int run) const { return run + 1 < count || !last_goes_on; }
  int64_t length(int run) const { return start[run + 1] - start[run] + (run == 0 ? rows_before : 0); }
};

// Reduces kVectors vectors of one run's columns, or with none the last few columns.
template <class Reducer, int kVectors, class N, class Finish>
HWY_INLINE void fold_columns(Rows<N> x, int begin, int end, int64_t column, Finish finish) {
  using V = VectorOf<N>;
  using At = Step<V, (kVectors > 0)>;
  constexpr int kTotals = std::max(kVectors, 1);
  const auto at = [&](int v) { return At{column + v * V::kLanes, x.width - column}; };
  V totals[kTotals];
  for (V& total : totals) total = Reducer::template identity<V>();
  for (int r = begin; r < end; ++r) {
    const N* row = x.at[r];
#pragma GCC unroll 4
    for (int v = 0; v < kTotals; ++v) totals[v] = Reducer::combine(totals[v], at(v).load(row));
  }
#pragma GCC unroll 4
  for (int v = 0; v < kTotals; ++v) finish(at(v), totals[v]);
}

// Sets `to` to the reduction of a run, combined with `carried` if the run resumes, times `factor`.
template <class Reducer, class N>
HWY_INLINE void fold_run(Rows<N> x, const Runs& runs, int run, const N* carried, N divisor, N* to) {
  using V = VectorOf<N>;
  const bool resumes = runs.resumes(run);
  const auto finish = [&](auto at, V total) HWY_ATTR {
    if (resumes) total = Reducer::combine(at.load(carried), total);
    at.store(divisor == 1 ? total : total / V(divisor), to);
  };
  const int begin = runs.start[run], end = runs.start[run + 1];
  int64_t column = 0;
  for (; column + 4 * V::kLanes <= x.width; column += 4 * V::kLanes) fold_columns<Reducer, 4>(x, begin, end, column, finish);
  for (; column + 2 * V::kLanes <= x.width; column += 2 * V::kLanes) fold_columns<Reducer, 2>(x, begin, end, column, finish);
  for (; column + V::kLanes <= x.width; column += V::kLanes) fold_columns<Reducer, 1>(x, begin, end, column, finish);
  if (column < x.width) fold_columns<Reducer, 0>(x, begin, end, column, finish);
}

// Sets `out` to e^(score - the largest of its segment so far). `peaks` keeps those from tile to
// tile, and the row after it gets the factors that bring the totals of earlier tiles up to date.
template <class N>
void softmax_powers(Rows<N> scores, const Runs& runs, N* peaks, N* out) {
  using V = VectorOf<N>;
  const int64_t heads = scores.width;
  for_each_vector<V>(heads, [&](auto at) HWY_ATTR {
    // A segment may begin with scores of -inf, and go on to finite ones.
    const V earlier = runs.resumes(0) ? at.load(peaks) : V(kLowest<N>);
    V peak = earlier;
    for (int run = 0; run < runs.count; ++run) {
      if (run > 0) peak = V(kLowest<N>);
      const int begin = runs.start[run], end = runs.start[run + 1];
      for (int r = begin; r < end; ++r) peak = at_least(peak, at.load(scores.at[r]));
      for (int r = begin; r < end; ++r) at.store(at.load(scores.at[r]) - peak, out + r * heads);
      if (runs.resumes(run)) at.store(exponential(earlier - peak).value(), peaks + heads);
    }
    at.store(peak, peaks);
  });
  for_each_vector<V>(runs.start[runs.count] * heads, [&](auto at) HWY_ATTR {
    at.store(exponential(at.load(out)).value(), out);
  });
}

// Applies `change(columns, number)` to each head's columns of `row`, with its number of `numbers`.
template <class N, class Change>
HWY_INLINE void for_each_head(N* row, int64_t size, const N* numbers, int64_t heads, Change change) {
  using V = VectorOf<N>;
  for (int64_t head = 0; head < heads; ++head, row += size) {
    const V number(numbers[head]);
    for_each_vector<V>(size, [&](auto at) HWY_ATTR { at.store(change(at.load(row), number), row); });
  }
}

ORT_EXT_END_ISA
