#include "cpu/rows/runs.h"

ORT_EXT_BEGIN_ISA
namespace {

enum class Weighting { kNone, kPerHead, kPerElement };

// Reduces kVectors vectors of every run from `column` on, or with none the last few columns.
template <class N, class Reducer, Weighting kWeighting, int kVectors>
HWY_NOINLINE void fold_columns(const Fold<N>& fold, const Runs& runs, int64_t column,
                               Upcoming ahead) {
  using V = VectorOf<N>;
  constexpr int kTotals = std::max(kVectors, 1);
  const int64_t rest = fold.values.width - column;
  const auto at = [=](int v) { return Step<V, (kVectors > 0)>{column + v * V::kLanes, rest}; };
  const N* const* values = fold.values.at;
  const N* const* weights = kWeighting == Weighting::kNone ? values : fold.weights->at;
  int64_t head_of[kTotals] = {};
  for (int v = 0; kWeighting == Weighting::kPerHead && v < kTotals; ++v) {
    head_of[v] = at(v).at * fold.weights->width / fold.values.width;
  }

  for (int run = 0, r = 0; run < runs.count; ++run) {
    V totals[kTotals];
    for (V& total : totals) total = Reducer::template identity<V>();
    for (const int end = runs.start[run + 1]; r < end; ++r) {
      ahead.fetch(r);
      const N *row = values[r], *own = weights[r];
#pragma GCC unroll 8
      for (int v = 0; v < kTotals; ++v) {
        if constexpr (kWeighting == Weighting::kNone) {
          totals[v] = Reducer::combine(totals[v], at(v).load(row));
        } else {
          const V weight = kWeighting == Weighting::kPerHead ? V(own[head_of[v]]) : at(v).load(own);
          totals[v] = mul_add(at(v).load(row), weight, totals[v]);
        }
      }
    }
    const bool resumes = run == 0 && runs.resumes();
    N* to = fold.totals[run];
#pragma GCC unroll 8
    for (int v = 0; v < kTotals; ++v) {
      const V total = resumes ? Reducer::combine(at(v).load(fold.carried), totals[v]) : totals[v];
      at(v).store(fold.divisors ? total / V(fold.divisors[run]) : total, to);
    }
  }
}

template <class N, class Reducer, Weighting kWeighting, int kVectors = 8>
void fold_from(int64_t column, const Fold<N>& fold, const Runs& runs, Prefetches& ahead) {
  constexpr int64_t kColumns = kVectors * VectorOf<N>::kLanes;
  if constexpr (kVectors == 0) {
    if (column == fold.values.width) return;
    fold_columns<N, Reducer, kWeighting, 0>(fold, runs, column, ahead.take());
  } else {
    for (; column + kColumns <= fold.values.width; column += kColumns) {
      fold_columns<N, Reducer, kWeighting, kVectors>(fold, runs, column, ahead.take());
    }
    fold_from<N, Reducer, kWeighting, kVectors / 2>(column, fold, runs, ahead);
  }
}

// Combines the rows of each run into its row of `to`, from `first` for the first run. A run is too
// short to repay a branch at its end, so each row stores the total so far.
template <class V, class At, class N, class RowAt, class Combine>
HWY_INLINE void scan_runs(At at, const Runs& runs, RowAt row_at, int64_t width, V first, V identity,
                          Combine combine, N* to, Upcoming ahead) {
  using Indices = Vec<hn::RebindToSigned<typename V::Tag>>;
  V total = first;
  Indices previous(0);
  for (int r = 0, rows = runs.start[runs.count]; r < rows; ++r) {
    ahead.fetch(r);
    const int run = runs.of_row[r];
    const auto is_same = std::exchange(previous, Indices(run)) == Indices(run);
    const Mask<typename V::Tag> goes_on = {hn::RebindMask(typename V::Tag(), is_same.raw)};
    total = combine(select(goes_on, total, identity), at.load(row_at(r)));
    at.store(total, to + run * width);
  }
}

template <class N, class V>
void softmax_with(Rows<N> scores, const Runs& runs, SoftmaxState<N> state, N* spare, N* out,
                  Prefetches& ahead) {
  using Wide = VectorOf<N>;
  const int64_t heads = scores.width;
  const int rows = runs.start[runs.count];
  N* last = spare + (runs.count - 1) * heads;

  // Scores of -inf may be followed by finite ones, so a peak is never below the lowest number.
  for_each_vector<V>(heads, [&](auto at) HWY_ATTR {
    const V lowest(kLowest<N>), earlier = runs.resumes() ? at.load(state.peaks) : lowest;
    const auto larger = [](V peak, V score) HWY_ATTR { return at_least(peak, score); };
    scan_runs(
        at, runs, [&](int r) { return scores.at[r]; }, heads, earlier, lowest, larger, spare,
        ahead.take());
    for (int r = 0; r < rows; ++r) {
      at.store(at.load(scores.at[r]) - at.load(spare + runs.of_row[r] * heads), out + r * heads);
    }
    const V sum = runs.resumes() ? at.load(state.sums) : V(0);
    at.store(sum * exponential(earlier - at.load(spare)).value(), state.factors);
    at.store(at.load(last), state.peaks);
  });
  for_each_vector<Wide>(
      rows * heads, [&](auto at) HWY_ATTR { at.store(exponential(at.load(out)).value(), out); });
  for_each_vector<V>(heads, [&](auto at) HWY_ATTR {
    const V earlier = at.load(state.factors);
    const auto plus = [](V sum, V power) HWY_ATTR { return sum + power; };
    scan_runs(
        at, runs, [&](int r) { return out + r * heads; }, heads, earlier, V(0), plus, spare,
        ahead.take());
    at.store(at.load(last), state.sums);
    // A sum is below 1 only if all its scores are -inf. That gives NaN only once the segment ends.
    if (runs.last_goes_on) at.store(at_least(at.load(last), V(1)), last);
    at.store(earlier / at.load(spare), state.factors);
    for (int run = 0; run < runs.count; ++run) {
      at.store(V(1) / at.load(spare + run * heads), spare + run * heads);
    }
    for (int r = 0; r < rows; ++r) {
      at.store(at.load(out + r * heads) * at.load(spare + runs.of_row[r] * heads), out + r * heads);
    }
  });
}

}  // namespace

template <class N>
void RunSteps<N>::fold(Reduction reduction, const Fold<N>& fold, const Runs& runs,
                       Prefetches& ahead) {
  using enum Weighting;
  const auto loop = reduction == Reduction::kMin               ? fold_from<N, Minimum, kNone>
                    : reduction == Reduction::kMax             ? fold_from<N, Maximum, kNone>
                    : !fold.weights                            ? fold_from<N, Sum, kNone>
                    : fold.weights->width == fold.values.width ? fold_from<N, Sum, kPerElement>
                                                               : fold_from<N, Sum, kPerHead>;
  loop(0, fold, runs, ahead);
}

// A partial vector is slow to store and to load again, so few heads take narrow whole ones.
template <class N>
void RunSteps<N>::softmax(Rows<N> scores, const Runs& runs, SoftmaxState<N> state, N* spare, N* out,
                          Prefetches& ahead) {
  const auto loop = scores.width >= VectorOf<N>::kLanes ? softmax_with<N, VectorOf<N>>
                    : scores.width >= 4                 ? softmax_with<N, VectorOf<N, 4>>
                                                        : softmax_with<N, VectorOf<N, 1>>;
  loop(scores, runs, state, spare, out, ahead);
}

template <class N>
void RunSteps<N>::join(SoftmaxState<N> into, SoftmaxState<N> other, int64_t heads) {
  using V = VectorOf<N>;
  for_each_vector<V>(heads, [&](auto at) HWY_ATTR {
    const V peak = at_least(at.load(into.peaks), at.load(other.peaks));
    const V own = at.load(into.sums) * exponential(at.load(into.peaks) - peak).value();
    const V more = at.load(other.sums) * exponential(at.load(other.peaks) - peak).value();
    at.store(peak, into.peaks), at.store(own + more, into.sums);
    at.store(own / at_least(own + more, V(1)), into.factors);
    at.store(more / at_least(own + more, V(1)), other.factors);
  });
}

template <class N>
void RunSteps<N>::scale(N* totals, int64_t width, const N* factors, int64_t heads) {
  using V = VectorOf<N>;
  const int64_t size = width / heads;
  for (int64_t head = 0; head < (size == 1 ? 1 : heads); ++head, totals += size) {
    for_each_vector<V>(size == 1 ? width : size, [&](auto at) HWY_ATTR {
      at.store(at.load(totals) * (size == 1 ? at.load(factors) : V(factors[head])), totals);
    });
  }
}

template struct RunSteps<float>;
template struct RunSteps<double>;

ORT_EXT_END_ISA
