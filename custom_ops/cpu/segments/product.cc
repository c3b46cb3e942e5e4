#include "cpu/segments/product.h"

#include <atomic>

#include "cpu/segments/by_runs.h"
#include "cpu/segments/sink.h"

ORT_EXT_BEGIN_ISA
namespace {

// Multiplies `totals` by message i of the block.
template <class T>
void multiply_by(const Messages& messages, const Block& block, int i, Columns columns,
                 Compute<T>* totals) {
  using V = VectorOf<T>;
  const Source<T> source(block, messages.width * sizeof(T), 0, messages.weights_per_message);
  const T *row = source.row(i), *weights = source.weights(i);
  const int64_t head = messages.weighted ? messages.columns_per_weight : 1;
  const int64_t end = columns.begin + columns.count;
  for (int64_t at = columns.begin, next; at < end; at = next) {
    next = head == 1 ? end : std::min((at / head + 1) * head, end);
    Compute<T>* own = totals + (at - columns.begin);
    for_each_vector<V>(next - at, [&](auto step) HWY_ATTR {
      V x = step.load(row + at);
      if (messages.weighted) {
        x = x * (head == 1 ? step.load(weights + at) : broadcast<V>(weights[at / head]));
      }
      step.store(step.load(own) * x, own);
    });
  }
}

template <class T>
bool multiply_chunk(const SegmentPlan& plan, const Order& order, Chunk rest, Columns columns,
                    void* out) {
  SegmentPlan finishing = plan;
  if (plan.base) finishing.finish.start = Start::kBaseIfEmpty;  // It is in the totals already.
  const Sink<T, Product> sink(finishing, out);
  Compute<T> totals[kPanel];
  int64_t current = -1, count = 0, unwritten = rest.first_segment;
  const auto move_to = [&](int64_t segment) {
    if (current >= 0) sink.write_row(current, columns, totals, count);
    sink.write_empty(unwritten, segment, columns);
    current = segment, count = 0, unwritten = segment + 1;
  };
  for (Block block; rest.begin < rest.end; rest.begin += block.length) {
    if (!order.read(rest, block) || !block.rows.check()) return false;
    for (int run = 0; run < block.runs; ++run) {
      if (block.segment[run] != current) {
        move_to(block.segment[run]);
        const int64_t first = current * plan.messages.width + columns.begin;
        plan.finish.start == Start::kBase
            ? convert(static_cast<const T*>(plan.base) + first, columns.count, totals)
            : fill(totals, columns.count, 1);
      }
      for (int i = block.start[run]; i < block.start[run + 1]; ++i, ++count) {
        multiply_by<T>(plan.messages, block, i, columns, totals);
      }
    }
    rest.first_segment = current;
  }
  move_to(rest.end_segment);
  return true;
}

}  // namespace

bool multiply_in_order(Context& context, const SegmentPlan& plan, const Order& order, void* out) {
  const int64_t width = plan.messages.width, panels = divide_up(width, kPanel);
  std::vector<Task> pieces, tasks;
  if (!order.split(run_task_size(order, width), pieces)) return false;
  for (const Task& piece : pieces) {
    const bool goes_on = piece.is_piece && !tasks.empty() && tasks.back().is_piece;
    goes_on ? void(tasks.back().end = piece.end) : tasks.push_back(piece);
  }
  std::atomic<bool> failed = false;
  context.parallel_for(std::ssize(tasks) * panels, [&](int64_t job) {
    SegmentTypes::visit(plan.type, [&]<class T>(T) {
      const Columns columns = Columns::panel(job % panels, width);
      if (!multiply_chunk<T>(plan, order, tasks[job / panels], columns, out)) failed = true;
    });
  });
  return !failed;
}

ORT_EXT_END_ISA
