// The steps that work down the rows of a tile, which come in order of segment.
#pragma once

#include "cpu/rows/tile.h"
#include "math/reduction.h"

ORT_EXT_BEGIN_ISA

// Run r is rows [start[r], start[r + 1]), all of one segment.
struct Runs {
  int count;
  int start[kMaxTileRows + 1], of_row[kMaxTileRows];
  int64_t segment[kMaxTileRows + 1];
  int64_t rows_before;  // Those of the first run's segment that earlier tiles held.
  bool last_goes_on;

  bool resumes() const { return rows_before > 0; }
  int ended() const { return count - last_goes_on; }
  int64_t length(int run) const { return start[run + 1] - start[run] + (run ? 0 : rows_before); }

  Runs with_a_row_each() const {
    Runs runs;
    runs.count = count, runs.rows_before = rows_before, runs.last_goes_on = last_goes_on;
    for (int run = 0; run <= count; ++run) runs.start[run] = run;
    return runs;
  }
};

// What a softmax keeps of a segment that goes on, for each head. Its weights so far add up to 1.
template <class N>
struct SoftmaxState {
  N *peaks, *sums;
  N* factors;  // They bring the totals of earlier tiles up to date.

  SoftmaxState(N* first, int64_t heads)
      : peaks(first), sums(first + heads), factors(first + 2 * heads) {}
};

template <class N>
struct Fold {
  Rows<N> values;
  const Rows<N>* weights;  // For a sum only. Each stands for one column, all, or whole vectors.
  const N* carried;        // The totals of a run that resumes.
  N* const* totals;        // Where each run's go.
  const N* divisors;       // Each run's, or null.
};

template <class N>
struct RunSteps {
  static void fold(Reduction reduction, const Fold<N>& fold, const Runs& runs, Prefetches& ahead);

  // The softmax of `scores` over each segment so far. `spare` has room for a row for each run.
  static void softmax(Rows<N> scores, const Runs& runs, SoftmaxState<N> state, N* spare, N* out,
                      Prefetches& ahead);

  // Joins the states of two pieces of a segment, and leaves in each the factors for its totals.
  static void join(SoftmaxState<N> into, SoftmaxState<N> other, int64_t heads);

  // Multiplies each head's columns by its factor.
  static void scale(N* totals, int64_t width, const N* factors, int64_t heads);
};

ORT_EXT_END_ISA
