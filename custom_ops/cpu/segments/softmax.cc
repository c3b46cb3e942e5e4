// SegmentSoftmax, by the same two strategies as the reductions. Exponentials are computed twice
// rather than stored, so that the half types round once.
#include "cpu/kernels.h"
#include "cpu/segments/by_runs.h"
#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA
namespace {

template <class T>
void softmax_by_table(Context& context, const SegmentPlan& plan, const TableLayout& layout,
                      T* out) {
  using Number = Compute<T>;
  using V = VectorOf<T>;
  const int64_t width = plan.messages.width, dropped = plan.segments.count;
  const T* scores = static_cast<const T*>(plan.messages.data);

  Table<Number, Maximum> tops(context, plan, layout, false);
  tops.accumulate([&](int64_t begin, int count, const int32_t*, Staged<Number>& staged) {
    return stage_messages<T>(plan.messages, begin, count, staged);
  });
  tops.merge([](int64_t, int) {});

  const auto exponentials = [&](int64_t begin, int count, const int32_t* segments,
                                Staged<Number>& staged) HWY_ATTR {
    gather_rows(tops.row(0), layout.stride, segments, count, width, staged.buffer);
    const T* from = scores + begin * width;
    for_each_vector<V>(count * width, [&](auto step) HWY_ATTR {
      step.store(exponential(step.load(from) - step.load(staged.buffer)).value(), staged.buffer);
    });
    store(V(0), staged.buffer + count * width);
    return true;
  };
  Table<Number, Sum> sums(context, plan, layout, false);
  sums.accumulate(exponentials);
  sums.merge([](int64_t, int) {});
  fill(sums.row(dropped), width, 0);  // Any other sum is at least 1, or NaN.

  const int64_t block = messages_per_block(width);
  context.parallel_for_ranges(
      plan.messages.count, 4 * block, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t at = begin; at < end; at += block) {
          const int count = static_cast<int>(std::min(block, end - at));
          int32_t segments[kBlock];
          Staged<Number> numerators, denominators;
          read_segments(plan.segments, at, count, segments);
          exponentials(at, count, segments, numerators);
          gather_rows(sums.row(0), layout.stride, segments, count, width, denominators.buffer);
          for_each_vector<V>(count * width, [&](auto step) HWY_ATTR {
            const V sum = step.load(denominators.buffer);
            step.store(select(sum == V(0), sum, step.load(numerators.buffer) / sum),
                       out + at * width);
          });
        }
      });
}

// One segment, in one panel of columns; `scores` and `out` start at the panel.
template <class T>
void softmax_of_run(std::span<const Key> run, const T* scores, int64_t width, int64_t columns,
                    T* out) {
  using V = VectorOf<T>;
  V tops[kPanel / V::kLanes], sums[kPanel / V::kLanes], errors[kPanel / V::kLanes];
  for (int64_t k = 0; k * V::kLanes < columns; ++k) {
    tops[k] = Maximum::identity<V>(), sums[k] = errors[k] = V(0);
  }
  const auto for_each_score = [&](auto use) HWY_ATTR {
    for (Key key : run) {
      const int64_t row = key.payload() * width;
      for_each_vector<V>(columns, [&](auto step) HWY_ATTR {
        use(step.load(scores + row), step.at / V::kLanes, step, row);
      });
    }
  };
  for_each_score([&](V x, int64_t k, auto...) HWY_ATTR { tops[k] = Maximum::combine(tops[k], x); });
  for_each_score([&](V x, int64_t k, auto...) HWY_ATTR {
    CompensatedSum<V> sum;
    sum.total = sums[k], sum.error = errors[k];
    sum += exponential(x - tops[k]).value();
    sums[k] = sum.total, errors[k] = sum.error;
  });
  for_each_score([&](V x, int64_t k, auto step, int64_t row) HWY_ATTR {
    step.store(exponential(x - tops[k]).value() / sums[k], out + row);
  });
}

template <class T>
void softmax_by_runs(Context& context, const SegmentPlan& plan, T* out) {
  constexpr int64_t kAhead = 16;
  const Grouping grouping = group_messages(context, plan);
  const Key* keys = grouping.keys;
  const int64_t width = plan.messages.width, count = grouping.count;
  const T* scores = static_cast<const T*>(plan.messages.data);
  for (int64_t i = count; i < plan.messages.count; ++i)
    fill(out + keys[i].payload() * width, width, 0);

  // A task takes the runs that start among its positions.
  const Order order(plan, grouping);
  const int64_t size = run_task_size(order, width), panels = divide_up(width, kPanel);
  context.parallel_for(divide_up(count, size) * panels, [&](int64_t job) HWY_ATTR {
    const Columns columns = Columns::panel(job % panels, width);
    const int64_t first = job / panels * size, last = std::min(first + size, count);
    for (int64_t begin = first == 0 ? 0 : order.run_around(first - 1).end, end = begin;
         begin < last; begin = end) {
      for (; end < count && keys[end].group() == keys[begin].group(); ++end) {
        if (end - begin >= kAhead || end + kAhead >= count) continue;
        const int64_t ahead = keys[end + kAhead].payload() * width + columns.begin;
        for (size_t at = 0; at < columns.count * sizeof(T); at += kCacheLine) {
          prefetch(scores + ahead, at), prefetch(out + ahead, at);
        }
      }
      softmax_of_run({keys + begin, keys + end}, scores + columns.begin, width, columns.count,
                     out + columns.begin);
    }
  });
}

}  // namespace

void segment_softmax(Context& context) {
  SegmentPlan plan = plan_segment_softmax(context);
  settle_counts(context, plan);
  void* out = context.output(0, context.input(0).shape);
  if (plan.messages.count == 0 || plan.messages.width == 0) return check_indices(context, plan);
  FloatTypes::visit(plan.type, [&]<class T>(T) {
    const std::optional<TableLayout> layout = TableLayout::choose(plan);
    layout ? softmax_by_table(context, plan, *layout, static_cast<T*>(out))
           : softmax_by_runs(context, plan, static_cast<T*>(out));
  });
}

ORT_EXT_END_ISA
