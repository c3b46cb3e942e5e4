#include "cpu/segments/by_runs.h"

#include "cpu/segments/short_runs.h"
#include "cpu/segments/tiles.h"
#include "cpu/segments/writer.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kTaskElements = 32 << 10;
constexpr int64_t kMessageOverhead = 4;  // What a message costs besides its row, in elements.
constexpr int64_t kMaxTasks = 128;

template <class T, class Reducer>
class RunReducer {
 public:
  using Number = Compute<T>;

  RunReducer(const SegmentPlan& plan, const Order& order, void* out)
      : plan_(plan),
        order_(order),
        writer_(plan, out),
        width_(plan.messages.width),
        mostly_empty_(plan.segments.count > (writer_.streams() ? 8 : 2) * order.count()) {}

  bool run(Context& context) const {
    std::vector<Task> tasks;
    if (!order_.split(run_task_size(order_, width_), tasks)) return false;
    // Tasks are even in messages, so they would share this work badly.
    if (mostly_empty_) writer_.write_all_empty(context, plan_.segments.count);

    // Each piece of a long run leaves a row of totals and a count.
    const bool has_pieces = std::ranges::count(tasks, true, &Task::is_piece) > 0;
    const int64_t panels = divide_up(width_, kPanel), jobs = std::ssize(tasks) * panels;
    Number* totals = context.scratch<Number>(has_pieces ? std::ssize(tasks) * width_ : 0);
    int64_t* counts = context.scratch<int64_t>(has_pieces ? jobs : 0);
    std::atomic<bool> failed = false;
    context.parallel_for(jobs, [&](int64_t job) {
      if (failed) return;
      const Task& task = tasks[job / panels];
      const Columns columns = Columns::panel(job % panels, width_);
      Block block;
      const bool ok =
          task.is_piece
              ? reduce_long_run(task, columns, block,
                                totals + job / panels * width_ + columns.begin, counts[job])
              : reduce_stretch(task, columns, block);
      writer_.flush();
      if (!ok) failed = true;
    });
    if (failed) return false;

    for (int64_t first = 0, next = 1; first < std::ssize(tasks); first = next++) {
      if (!tasks[first].is_piece) continue;
      int64_t count = counts[first * panels];
      for (; tasks[next].is_piece; ++next) {  // Whole runs, or none, always follow the last piece.
        combine_into<Reducer>(totals + first * width_, totals + next * width_, width_);
        count += counts[next * panels];
      }
      writer_.write_row(tasks[first].first_segment, {0, width_}, totals + first * width_, count);
    }
    writer_.flush();
    return true;
  }

 private:
  bool reduce_stretch(Stretch rest, Columns columns, Block& block) const {
    while (rest.begin < rest.end) {
      if (!order_.read(rest, block)) return false;
      const int64_t segment = block.segment[0], next_segment = block.segment[block.runs - 1] + 1;
      write_gaps(rest.first_segment, block, columns);
      if (block.is_cut) {
        const int64_t end = std::min(order_.run_around(rest.begin).end, rest.end);
        Number totals[kPanel];
        int64_t count;
        if (!reduce_long_run({rest.begin, end, segment, next_segment}, columns, block, totals,
                             count)) {
          return false;
        }
        writer_.write_row(segment, columns, totals, count);
        rest.begin = end;
      } else {
        if (width_ == 1) {
          write_scalar_runs(block);
        } else if (are_short_runs<T>(plan_.messages, block)) {
          write_short_runs(block);
        } else {
          write_wide_runs(block, columns);
        }
        rest.begin += block.length;
      }
      rest.first_segment = next_segment;
    }
    if (!mostly_empty_) writer_.write_empty(rest.first_segment, rest.end_segment, columns);
    return true;
  }

  // Block by block, so that rounding errors do not pile up.
  bool reduce_long_run(Stretch rest, Columns columns, Block& block, Number* totals,
                       int64_t& count) const {
    alignas(kCacheLine) Number so_far[kPanel], more[kPanel];
    fill(so_far, columns.count, Reducer::template identity<Number>());
    int64_t seen = 0;
    for (; rest.begin < rest.end; rest.begin += block.length) {
      if (!order_.read(rest, block)) return false;

      width_ == 1 ? reduce_scalar_runs<T, Reducer>(plan_.messages, block, more)
                  : reduce_wide_runs<T, Reducer>(plan_.messages, {block, 0, 1, columns, more});
      combine_into<Reducer>(so_far, more, columns.count);
      seen += block.count(0);
    }
    std::copy_n(so_far, columns.count, totals);
    count = seen;
    return true;
  }

  // The empty segments from `first` up to the block's last.
  void write_gaps(int64_t first, const Block& block, Columns columns) const {
    const int64_t last = block.segment[block.runs - 1];
    if (mostly_empty_ || last - first + 1 == block.runs) return;
    // Writing a narrow row twice costs less than a mispredicted branch.
    if (width_ * sizeof(T) <= kCacheLine && !writer_.streams()) {
      return writer_.write_empty(first, last, columns);
    }
    for (int run = 0; run < block.runs; first = block.segment[run++] + 1) {
      if (first < block.segment[run]) writer_.write_empty(first, block.segment[run], columns);
    }
  }

  void write_scalar_runs(const Block& block) const {
    Number totals[kBlock], counts[kBlock];
    reduce_scalar_runs<T, Reducer>(plan_.messages, block, totals);
    for (int run = 0; run < block.runs; ++run) counts[run] = static_cast<Number>(block.count(run));
    if (!block.has_gaps()) {
      writer_.write_elements(block.segment[0], block.runs, totals, counts);
    } else {
      writer_.write_scattered(block.segment, block.runs, totals, counts);
    }
  }

  void write_short_runs(const Block& block) const {
    alignas(kCacheLine) Number totals[(kBlock + 1) * VectorOf<T>::kLanes];
    reduce_short_runs<T, Reducer>(plan_.messages, block, totals);
    if (!block.has_gaps()) {
      uint32_t counts[kBlock];
      for (int run = 0; run < block.runs; ++run) counts[run] = block.count(run);
      return writer_.write_narrow_rows(block.segment[0], block.runs, totals, counts);
    }
    for (int run = 0; run < block.runs; ++run) {
      writer_.write_row(block.segment[run], {0, width_}, totals + run * width_, block.count(run));
    }
  }

  void write_wide_runs(const Block& block, Columns columns) const {
    alignas(kCacheLine) Number totals[kBufferElements];
    Batch<T> batch = {block, 0, 0, columns, totals};
    const int64_t stride = round_up(columns.count, VectorOf<T>::kLanes);
    if (tiles_can_finish()) {
      batch.out = writer_.out();
      batch.averages = plan_.finish.divides();
    } else {
      batch.stride = stride;
    }
    for (; batch.first < block.runs; batch.first += batch.count) {
      batch.count = std::min(static_cast<int>(kBufferElements / stride), block.runs - batch.first);
      reduce_wide_runs<T, Reducer>(plan_.messages, batch);
      for (int i = 0; !batch.out && i < batch.count; ++i) {
        const int run = batch.first + i;
        writer_.write_row(block.segment[run], columns, totals + i * stride, block.count(run));
      }
    }
  }

  // Only padding can leave a run with no messages.
  bool tiles_can_finish() const {
    const Finish how = plan_.finish;
    if (how.start != Start::kNothing || writer_.streams()) return false;
    if (how.divides()) return how.reduction == Reduction::kMean && !std::is_integral_v<T>;
    return !how.needs_count() || plan_.messages.padding_row < 0;
  }

  const SegmentPlan& plan_;
  const Order& order_;
  Writer<T, Reducer> writer_;
  int64_t width_;
  bool mostly_empty_;
};

}  // namespace

int64_t run_task_size(const Order& order, int64_t width) {
  const int64_t tasks = std::max<int64_t>(kMaxTasks / divide_up(width, kPanel), 1);
  return std::max(kTaskElements / (std::min<int64_t>(width, kPanel) + kMessageOverhead),
                  divide_up(order.count(), tasks));
}

bool reduce_by_runs(Context& context, const SegmentPlan& plan, const Order& order, void* out) {
  bool ok = false;
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    ok = RunReducer<T, Reducer>(plan, order, out).run(context);
  });
  return ok;
}

ORT_EXT_END_ISA
