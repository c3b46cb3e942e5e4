#include "ops/scatter_along.h"

#include "cuda/indexing.cuh"
#include "cuda/kernels.h"
#include "cuda/segments/reduce.h"
#include "cuda/segments/verdict.h"

namespace ort_ext::cuda {
namespace {

// Each update's place in the base. Both are counted in rows, of which `columns` make up `inner`.
__global__ void flatten(AlongPlan plan, Divisor columns, Divisor updates, int64_t count,
                        int64_t* ids) {
  const int64_t at = thread_index(), row = columns.quotient(at);
  if (at >= count) return;
  const int64_t position = plan.position_at(plan.is_full ? at : updates.remainder(row));
  ids[at] = position < 0 ? -1
                         : (updates.quotient(row) * plan.positions + position) * columns.value() +
                               columns.remainder(at);
}

__global__ void find_bad_position(AlongPlan plan, int64_t count, IdSummary* summary) {
  if (thread_index() < count && plan.position_at(thread_index()) < 0) atomicOr(&summary->bad, 1u);
}

const IdSummary* check_index(Stream& stream, AlongPlan plan, int64_t count) {
  auto* summary = stream.zeroed_scratch<IdSummary>();
  stream.launch(find_bad_position, thread_for_each(count), plan, count, summary);
  if (stream.is_captured() || !stream.read(summary).bad) return summary;
  const HostIndices copy = stream.on_host(plan.index, count);
  plan.index = copy;
  fail_on_bad_position(plan, count);
}

// A place holds its last update's number + 1.
__global__ void find_last_updates(const int64_t* ids, int64_t count, unsigned long long* lasts) {
  const int64_t at = thread_index();
  if (at < count && ids[at] >= 0)
    atomicMax(lasts + ids[at], static_cast<unsigned long long>(at + 1));
}

template <class T>
__global__ void write_last_updates(const T* base, const T* updates, const unsigned long long* lasts,
                                   Divisor width, int64_t count, T* out) {
  const int64_t at = thread_index();
  if (at >= count) return;
  const auto last = static_cast<int64_t>(lasts[width.quotient(at)]);
  out[at] = last ? updates[(last - 1) * width.value() + width.remainder(at)] : base[at];
}

}  // namespace

void scatter_along(Context& context, Stream& stream) {
  const AlongPlan plan = plan_scatter_along(context);
  const Tensor &base = context.input(0), &updates = context.input(2);
  const IdSummary* summary = check_index(stream, plan, context.input(1).size());
  if (base.size() == 0) return void(context.output(0, base.shape));

  const int64_t width = plan.is_full ? 1 : plan.inner, count = updates.size() / width;
  int64_t* ids = stream.scratch<int64_t>(count);
  stream.launch(flatten, thread_for_each(count), plan, Divisor(plan.inner / width),
                Divisor(std::max<int64_t>(plan.updates, 1)), count, ids);
  if (!plan.replaces && count > 0) {
    SegmentPlan segments = plan.as_segments(context, width, {ids, DType::kInt64});
    segments.hints.are_checked = true;
    return reduce_segments(context, stream, segments);
  }
  auto* lasts = stream.zeroed_scratch<unsigned long long>(base.size() / width);
  stream.launch(find_last_updates, thread_for_each(count), ids, count, lasts);
  void* out = context.output(0, base.shape);
  SegmentTypes::visit(base.type, [&]<class T>(T) {
    stream.launch(write_last_updates<T>, thread_for_each(base.size()), base.as<T>(),
                  updates.as<T>(), lasts, Divisor(width), base.size(), static_cast<T*>(out));
  });
  if (stream.is_captured()) spoil_if_bad(stream, summary, out, base.size() * size_of(base.type));
}

}  // namespace ort_ext::cuda
