// SegmentSoftmax, by tables or by runs, as the reductions are. For the half types, exponentials
// are computed twice rather than stored, so that they round once.
#include "cpu/kernels.h"
#include "cpu/segments/by_runs.h"
#include "cpu/segments/by_tables.h"
#include "cpu/segments/sorting.h"
#include "cpu/segments/strategy.h"

ORT_EXT_BEGIN_ISA
namespace {

// Copies the table's row for each segment into consecutive rows, and up to a vector more.
template <class Number>
void look_up(const Table<Number>& table, const uint64_t* segments, int count, Number* to) {
  const int64_t width = table.width, stride = table.stride;
  const Number* rows = table.totals;

  const auto copy = [&]<class Piece>(Piece, auto pieces) HWY_ATTR {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      for (int k = 0; k < pieces; ++k) {
        const int at = k * Piece::kLanes;
        store(load<Piece>(rows + segments[i] * stride + at), to + i * width + at);
      }
    }
  };
  constexpr std::integral_constant<int, 1> kOnce;
  if (stride <= VectorOf<Number>::kLanes) {
    if (stride == 1) return copy(VectorOf<Number, 1>(), kOnce);
    if (stride <= 4) return copy(VectorOf<Number, 4>(), kOnce);
    if (stride == 8) return copy(VectorOf<Number, 8>(), kOnce);
  }
  copy(VectorOf<Number>(), stride / VectorOf<Number>::kLanes);
}

template <class T>
void softmax_by_tables(Context& context, const SegmentPlan& plan, int64_t parts, T* out) {
  using Number = Compute<T>;
  using V = VectorOf<T>;
  using Buffer = std::array<Number, kBufferElements + V::kLanes>;
  const int64_t width = plan.messages.width;
  const int block = static_cast<int>(std::min<int64_t>(kBlock, kBufferElements / width));
  const T* scores = static_cast<const T*>(plan.messages.data);

  const Tables<Number, Maximum> tops(context, plan, parts);
  tops.template add_messages<T>();
  tops.merge([](int64_t, int64_t) {});

  const auto exponentials = [&](int64_t begin, int count, const uint64_t* segments,
                                Number* to) HWY_ATTR {
    look_up(tops.merged(), segments, count, to);
    const T* from = scores + begin * width;
    for_each_vector<V>(count * width, [=](auto step) HWY_ATTR {
      step.store(exponential(step.load(from) - step.load(to)).value(), to);
    });
  };
  const Tables<Number, Sum> sums(context, plan, parts);
  sums.accumulate(block, [&](Table<Number>& table, int64_t begin, int count, IndexBlock& ids) {
    if (!ids.check()) return false;
    alignas(kCacheLine) Buffer terms;
    exponentials(begin, count, ids.values, terms.data());
    if constexpr (!kIsHalf<T>) convert(terms.data(), count * width, out + begin * width);
    const SegmentPlan block_plan = {
        dtype_of<Number>(), {count, terms.data(), count, width, {}}, {}, {}};
    MessageBlock located;
    located.find(block_plan, 0, count);
    return scatter<Number, Sum>(table, block_plan.messages, located, ids, count);
  });
  sums.merge([](int64_t, int64_t) {});
  fill(sums.merged().row(plan.segments.count), width, 0);  // Marks the dropped: no other sum is 0.

  context.parallel_for_ranges(
      plan.messages.count, 4 * block, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t at = begin; at < end; at += block) {
          const int count = static_cast<int>(std::min<int64_t>(block, end - at));

          alignas(kCacheLine) Buffer terms, totals;
          IndexBlock ids;
          ids.read(plan.segments, at, plan.messages.count, count);
          ids.check();
          if constexpr (kIsHalf<T>) exponentials(at, count, ids.values, terms.data());
          look_up(sums.merged(), ids.values, count, totals.data());
          T* to = out + at * width;
          for_each_vector<V>(count * width, [&](auto step) HWY_ATTR {
            const V sum = step.load(totals.data());
            const V term = kIsHalf<T> ? step.load(terms.data()) : step.load(to);
            step.store(select(sum == V(0), sum, term / sum), to);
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
  constexpr int64_t kLead = 16;
  const std::span<const Key> sorted = sort_messages(context, plan);
  const Key* keys = sorted.data();
  const int64_t width = plan.messages.width, count = std::ssize(sorted);
  const T* scores = static_cast<const T*>(plan.messages.data);
  for (int64_t i = count; i < plan.messages.count; ++i)
    fill(out + keys[i].payload() * width, width, 0);

  // A task takes the runs that start among its positions.
  const Order order(plan, sorted);
  const int64_t size = run_task_size(order, width), panels = divide_up(width, kPanel);
  context.parallel_for(divide_up(count, size) * panels, [&](int64_t job) HWY_ATTR {
    const Columns columns = Columns::panel(job % panels, width);
    const int64_t first = job / panels * size, last = std::min(first + size, count);
    for (int64_t begin = first == 0 ? 0 : order.run_around(first - 1).end, end = begin;
         begin < last; begin = end) {
      for (; end < count && keys[end].group() == keys[begin].group(); ++end) {
        if (end - begin >= kLead || end + kLead >= count) continue;
        const int64_t ahead = keys[end + kLead].payload() * width + columns.begin;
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
  const Strategy strategy = choose_strategy(context, plan, {.runs = false, .in_output = false});
  FloatTypes::visit(plan.type, [&]<class T>(T) {
    strategy == Strategy::kTables
        ? softmax_by_tables(context, plan, table_count(plan), static_cast<T*>(out))
        : softmax_by_runs(context, plan, static_cast<T*>(out));
  });
}

ORT_EXT_END_ISA
