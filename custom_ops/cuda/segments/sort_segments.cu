#include "cuda/kernels.h"
#include "cuda/segments/grouping.cuh"

namespace ort_ext::cuda {
namespace {

__global__ void count_kept(Order order, int64_t messages, int64_t* kept) {
  *kept = first_where(0, messages, [&](int64_t at) { return order.segment_at(at) == kDropped; });
}

__global__ void write_outputs(Order order, IndexArray indices, int64_t count, int32_t* ids,
                              int64_t* names) {
  const int64_t at = thread_index();
  if (at >= count) return;
  const int64_t message = order.entries ? Entry::position(order.entries[at]) : at;
  const int64_t id = order.segments.ids[message], segment = order.segments.segment_for(id);
  // A bad id that nobody waited for stays bad, for the reduction that reads it to report.
  ids[at] = static_cast<int32_t>(segment < 0 ? clamp(id, int64_t{INT32_MIN}, int64_t{INT32_MAX})
                                             : segment);
  names[at] = indices ? indices[message] : message;
}

}  // namespace

void sort_segments(Context& context, Stream& stream) {
  SegmentPlan plan = plan_sort_segments(context);
  // It must then wait for the number of messages anyway.
  if (plan.segments.negative_ids == NegativeIds::kDrop) plan.hints.are_checked = false;
  const Order order = Grouping(stream, plan).order();
  int64_t count = plan.messages.count;
  if (plan.segments.negative_ids == NegativeIds::kDrop) {
    int64_t* kept = stream.scratch<int64_t>(1);
    stream.launch(count_kept, {.blocks = 1, .threads = 1}, order, count, kept);
    count = stream.read(kept);
  }
  auto* ids = static_cast<int32_t*>(context.output(0, {count}));
  auto* names = static_cast<int64_t*>(context.output(1, {count}));
  stream.launch(write_outputs, thread_for_each(count), order, context.input(2).indices(), count,
                ids, names);
}

}  // namespace ort_ext::cuda
