// A row program's reductions by segment, with no atomics.
//
// The rows come in the order of their segments, and a task takes consecutive tiles of them. It
// finishes each segment that lies within it. Of the others it leaves partial results, which a
// second kernel joins in order.
#pragma once

#include "cuda/rows/tile.cuh"
#include "cuda/segments/grouping.cuh"

namespace ort_ext::cuda {

// For a softmax, the total and the sum are weighted by e^(score - top).
template <class N>
struct Partial {
  N total, top, sum;
};

template <class N>
struct Reductions {
  Groups groups;
  int64_t task_rows;
  int carried;
  Partial<N>* partials;

  // Each task has a row for the segment that ends in it, and two that its tiles take in turn for
  // the one that goes on. It has an even number of tiles, so its last leaves that in the second.
  static constexpr int kSlots = 3, kEnding = 2, kGoingOn = 1;

  ORT_EXT_DEVICE Partial<N>& slot(int64_t task, int which, const Step& step, int column) const {
    return partials[(task * kSlots + which) * carried + step.room + column];
  }

  ORT_EXT_DEVICE static Partial<N> identity(const Step& step) {
    Partial<N> none = {0, -kInfinity<N>, 0};
    visit_reducer(step.reduction,
                  [&]<class Reducer>(Reducer) { none.total = Reducer::template identity<N>(); });
    return none;
  }

  ORT_EXT_DEVICE static Partial<N> combine(const Step& step, Partial<N> a, Partial<N> b) {
    if (step.kind == StepKind::kSoftmaxSum) {
      const N top = Maximum::combine(a.top, b.top), left = softmax_power(a.top, top),
              right = softmax_power(b.top, top);
      return {a.total * left + b.total * right, top, a.sum * left + b.sum * right};
    }
    visit_reducer(step.reduction,
                  [&]<class Reducer>(Reducer) { a.total = Reducer::combine(a.total, b.total); });
    return a;
  }

  ORT_EXT_DEVICE static void finish(const DeviceScript& script, const Step& step, int64_t at,
                                    int64_t count, Partial<N> all) {
    if (step.kind == StepKind::kSoftmaxSum)
      return write_element<N>(step, at, count ? all.total / all.sum : 0);
    const bool has_base = step.operands > 2;
    const N base = has_base ? read_element<N>(script.operand(step, 2), at) : 0;
    visit_reducer(step.reduction, [&]<class Reducer>(Reducer) {
      const Finish how = {step.reduction, has_base ? Start::kBase : Start::kNothing};
      write_element(step, at, cuda::finish<Reducer, N>(how, all.total, count_as<N>(count), base));
    });
  }

  // The thread at the first row of a segment's run takes that run's column.
  ORT_EXT_DEVICE void add_tile(const Tile<N>& tile, const Step& step, const int* segments,
                               int64_t first, int turn) const {
    const bool is_softmax = step.kind == StepKind::kSoftmaxSum;
    const Operand<N> scores = tile.operand(step, 0), x = tile.operand(step, is_softmax);
    const int64_t task = blockIdx.x;
    Tile<N>::for_each(step, tile.rows, step.width, [&](int row, int column) {
      if (row > 0 && segments[row] == segments[row - 1]) return;
      const int64_t segment = segments[row], begin = groups.start(segment),
                    end = groups.start(segment + 1);
      const int head = column / (step.width / scores.width),
                stop = static_cast<int>(at_most<int64_t>(end - first, tile.rows));
      Partial<N> all = identity(step);
      for (; row < stop; ++row) all = combine(step, all, {x(row, column), scores(row, head), 1});
      if (begin < first && turn > 0)
        all = combine(step, slot(task, (turn - 1) % 2, step, column), all);
      if (end > first + tile.rows) {
        slot(task, turn % 2, step, column) = all;
      } else if (begin < task * task_rows) {
        slot(task, kEnding, step, column) = all;
      } else {
        finish(tile.script, step, segment * step.width + column, end - begin, all);
      }
    });
  }

  // For a segment that is empty, or that spans several tasks.
  ORT_EXT_DEVICE void join(const DeviceScript& script, const Step& step, int64_t segment,
                           int column) const {
    const int64_t begin = groups.start(segment), end = groups.start(segment + 1);
    Partial<N> all = identity(step);
    if (begin < end) {
      const int64_t first = begin / task_rows, last = (end - 1) / task_rows;
      if (first == last) return;
      for (int64_t task = first; task <= last; ++task)
        all = combine(step, all, slot(task, task == last ? kEnding : kGoingOn, step, column));
    }
    finish(script, step, segment * step.width + column, end - begin, all);
  }
};

}  // namespace ort_ext::cuda
