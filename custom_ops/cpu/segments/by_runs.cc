#include "cpu/segments/by_runs.h"

#include <atomic>

#include "cpu/segments/coded_runs.h"
#include "cpu/segments/narrow_runs.h"
#include "cpu/segments/sink.h"
#include "cpu/segments/tiles.h"

ORT_EXT_BEGIN_ISA
namespace {

// Tasks are even in messages, so they would share the work on many empty rows badly. Those are then
// all written first.
bool is_mostly_empty(const SegmentPlan& plan, const Order& order) {
  const bool is_slow_to_rewrite =
      should_stream(plan) || plan.messages.width * size_of(plan.type) > 4 * kCacheLine;
  return plan.segments.count > (is_slow_to_rewrite ? 8 : 2) * order.count();
}

// A loop that stops at an index may only have met a negative one.
template <class Loop>
bool with_checked_rows(Block& block, Loop loop) {
  while (!loop()) {
    if (!block.rows.check()) return false;
  }
  return true;
}

// One task's work.
template <class T, class Reducer>
class RunReducer {
 public:
  using Number = Compute<T>;

  RunReducer(const SegmentPlan& plan, const Order& order, void* out)
      : plan_(plan),
        order_(order),
        sink_(plan, out),
        width_(plan.messages.width),
        mostly_empty_(is_mostly_empty(plan, order)) {}

  bool reduce_chunk(Chunk rest, Columns columns, Block& block) const {
    while (rest.begin < rest.end) {
      if (!order_.read(rest, block)) return false;
      const int64_t segment = block.segment[0], next_segment = block.segment[block.runs - 1] + 1;
      write_gap(rest.first_segment, segment, columns);
      if (block.is_cut) {
        const int64_t end = std::min(order_.run_around(rest.begin).end, rest.end);
        Number totals[kPanel];
        int64_t count;
        if (!reduce_long_run({rest.begin, end, segment, next_segment}, columns, block, totals,
                             count)) {
          return false;
        }
        sink_.write_row(segment, columns, totals, count);
        rest.begin = end;
      } else {
        const NarrowLoop loop = narrow_loop<T>(plan_.messages, block);
        const auto write = [&] {
          return loop != NarrowLoop::kNone ? write_narrow_runs(loop, block)
                                           : write_wide_runs(block, columns);
        };
        if (!with_checked_rows(block, write)) return false;
        rest.begin += block.length;
      }
      rest.first_segment = next_segment;
    }
    write_gap(rest.first_segment, rest.end_segment, columns);
    return true;
  }

  // Block by block, so that rounding errors do not pile up.
  bool reduce_long_run(Chunk rest, Columns columns, Block& block, Number* totals,
                       int64_t& count) const {
    alignas(kCacheLine) Number so_far[kPanel], more[kPanel];
    fill(so_far, columns.count, Reducer::template identity<Number>());
    int64_t seen = 0;
    for (; rest.begin < rest.end; rest.begin += block.length) {
      if (!order_.read(rest, block)) return false;
      const NarrowLoop loop = narrow_loop<T>(plan_.messages, block);
      const auto reduce = [&] {
        return loop != NarrowLoop::kNone
                   ? reduce_narrow_runs<T, Reducer>(loop, plan_.messages, block, more)
                   : reduce_batch({block, 0, 1, columns, more});
      };
      if (!with_checked_rows(block, reduce)) return false;
      combine_into<Reducer>(so_far, more, columns.count);
      seen += block.count(0);
    }
    std::copy_n(so_far, columns.count, totals);
    count = seen;
    return true;
  }

 private:
  bool reduce_batch(const Batch<T>& batch) const {
    if constexpr (std::is_same_v<T, float>) {
      if (plan_.messages.codes) return reduce_coded_runs<Reducer>(plan_.messages, batch);
    }
    return reduce_wide_runs<T, Reducer>(plan_.messages, batch);
  }

  void write_gap(int64_t first, int64_t end, Columns columns) const {
    if (first < end && !mostly_empty_) sink_.write_empty(first, end, columns);
  }

  // With the empty rows since the run before, so that a stream of output is unbroken.
  void write_run(const Block& block, int run, Columns columns, const Number* totals) const {
    if (run > 0) write_gap(block.segment[run - 1] + 1, block.segment[run], columns);
    sink_.write_row(block.segment[run], columns, totals, block.count(run));
  }

  // Writing a narrow row twice costs less than a mispredicted branch.
  void write_gaps_ahead(const Block& block, Columns columns) const {
    if (!block.has_gaps()) return;
    if (width_ * sizeof(T) <= kCacheLine) {
      return write_gap(block.segment[0], block.segment[block.runs - 1], columns);
    }
    for (int run = 1; run < block.runs; ++run)
      write_gap(block.segment[run - 1] + 1, block.segment[run], columns);
  }

  bool write_narrow_runs(NarrowLoop loop, const Block& block) const {
    alignas(kCacheLine) Number totals[(kBlock + 1) * VectorOf<T>::kLanes];
    if (!reduce_narrow_runs<T, Reducer>(loop, plan_.messages, block, totals)) return false;
    Number counts[kBlock];
    for (int run = 0, runs = block.runs; run < runs; ++run)
      counts[run] = static_cast<Number>(block.count(run));
    if (!block.has_gaps()) {
      sink_.write_narrow_rows(block.segment[0], block.runs, totals, counts);
    } else if (sink_.streams()) {
      for (int run = 0; run < block.runs; ++run)
        write_run(block, run, {0, width_}, totals + run * width_);
    } else {
      write_gaps_ahead(block, {0, width_});
      sink_.write_scattered(block.segment, block.runs, totals, counts);
    }
    return true;
  }

  bool write_wide_runs(const Block& block, Columns columns) const {
    alignas(kCacheLine) Number totals[kBufferElements];
    Batch<T> batch = {block, 0, 0, columns, totals};
    const int64_t stride = round_up(columns.count, VectorOf<T>::kLanes);
    if (tiles_can_finish()) {
      write_gaps_ahead(block, columns);
      batch.out = sink_.out();
      batch.averages = plan_.finish.divides();
      if (plan_.finish.start == Start::kBase) batch.base = static_cast<const T*>(plan_.base);
    } else {
      batch.stride = stride;
    }
    for (; batch.first < block.runs; batch.first += batch.count) {
      batch.count = std::min(static_cast<int>(kBufferElements / stride), block.runs - batch.first);
      if (!reduce_batch(batch)) return false;
      for (int i = 0; !batch.out && i < batch.count; ++i) {
        write_run(block, batch.first + i, columns, totals + i * stride);
      }
    }
    return true;
  }

  // Only padding can leave a run with no messages.
  bool tiles_can_finish() const {
    const Finish how = plan_.finish;
    if (sink_.streams() || how.start == Start::kExtreme) return false;
    if (how.start == Start::kBase) return !how.divides();
    if (how.divides()) return how.reduction == Reduction::kMean && !std::is_integral_v<T>;
    return !how.needs_count() || plan_.messages.padding_row < 0;
  }

  const SegmentPlan& plan_;
  const Order& order_;
  Sink<T, Reducer> sink_;
  int64_t width_;
  bool mostly_empty_;
};

template <class T, class Reducer>
bool reduce(Context& context, const SegmentPlan& plan, const Order& order, void* out) {
  using Number = Compute<T>;
  const int64_t width = plan.messages.width;
  std::vector<Task> tasks;
  if (!order.split(run_task_size(order, width), tasks)) return false;
  if (is_mostly_empty(plan, order)) {
    context.parallel_for_ranges(plan.segments.count, divide_up(4 * kTaskElements, width),
                                [&](int64_t first, int64_t end) {
                                  Sink<T, Reducer>(plan, out).write_empty(first, end, {0, width});
                                });
  }

  // Each piece of a long run leaves a row of totals and a count.
  const bool has_pieces = std::ranges::count(tasks, true, &Task::is_piece) > 0;
  const int64_t panels = divide_up(width, kPanel), jobs = std::ssize(tasks) * panels;
  Number* totals = context.scratch<Number>(has_pieces ? std::ssize(tasks) * width : 0);
  int64_t* counts = context.scratch<int64_t>(has_pieces ? jobs : 0);
  std::atomic<bool> failed = false;
  context.parallel_for(jobs, [&](int64_t job) {
    if (failed) return;
    const Task& task = tasks[job / panels];
    const Columns columns = Columns::panel(job % panels, width);
    const RunReducer<T, Reducer> reducer(plan, order, out);
    Block block;
    if (task.is_piece) {
      Number* own = totals + job / panels * width + columns.begin;
      if (!reducer.reduce_long_run(task, columns, block, own, counts[job])) failed = true;
    } else if (!reducer.reduce_chunk(task, columns, block)) {
      failed = true;
    }
  });
  if (failed) return false;

  for (int64_t first = 0, next = 1; first < std::ssize(tasks); first = next++) {
    if (!tasks[first].is_piece) continue;
    int64_t count = counts[first * panels];
    for (; tasks[next].is_piece; ++next) {  // Whole runs, or none, always follow the last piece.
      combine_into<Reducer>(totals + first * width, totals + next * width, width);
      count += counts[next * panels];
    }
    Sink<T, Reducer>(plan, out).write_row(tasks[first].first_segment, {0, width},
                                          totals + first * width, count);
  }
  return true;
}

}  // namespace

int64_t run_task_size(const Order& order, int64_t width) {
  const int64_t worthwhile = order.count() / fewest_task_messages(std::min<int64_t>(width, kPanel));
  // Past the first few, a task must repay its own cost several times over.
  const int64_t wanted = std::clamp<int64_t>(worthwhile, 1, std::max<int64_t>(worthwhile / 8, 8));
  const int64_t most = std::max<int64_t>(kMaxRunTasks / divide_up(width, kPanel), 1);
  const int64_t tasks = std::min<int64_t>(std::bit_ceil<uint64_t>(wanted), most);
  return std::max<int64_t>(divide_up(order.count(), tasks), 1);
}

bool reduce_by_runs(Context& context, const SegmentPlan& plan, const Order& order, void* out) {
  bool ok = false;
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    ok = reduce<T, Reducer>(context, plan, order, out);
  });
  return ok;
}

ORT_EXT_END_ISA
