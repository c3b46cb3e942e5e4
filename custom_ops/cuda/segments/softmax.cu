// SegmentSoftmax in two readings of the scores: one for each segment's maximum and sum together,
// and one to write.
#include "cuda/kernels.h"
#include "cuda/segments/engine.cuh"
#include "cuda/segments/tally.h"

namespace ort_ext::cuda {
namespace {

template <class T>
struct SoftmaxJob {
  using Real = Compute<T>;
  static constexpr bool kWritesMessages = true;
  static constexpr int kResidentBlocks = 4, kBatch = 4;

  // The sum is of e^(score - top). It is NaN if a score is NaN or +inf.
  struct State {
    Real top, sum;
  };

  Order order;
  const T* scores;
  T* out;
  int64_t width;

  ORT_EXT_DEVICE State identity() const { return {-kInfinity<Real>, 0}; }

  ORT_EXT_DEVICE State combine(State a, State b) const {
    const Real top = Maximum::combine(a.top, b.top);
    return {top, a.sum * softmax_power(a.top, top) + b.sum * softmax_power(b.top, top)};
  }

  ORT_EXT_DEVICE State fold(Span span, int64_t column) const {
    State state = identity();
#pragma unroll 1
    for (; span.has(0); span.skip(kBatch)) {
      int64_t offsets[kBatch];
      Real batch[kBatch];
      load_batch(span, column, offsets, batch);
      Real top = state.top, sum = 0;
#pragma unroll
      for (Real score : batch) top = Maximum::combine(top, score);
#pragma unroll
      for (Real score : batch) sum += softmax_power(score, top);
      state = {top, mul_add(state.sum, softmax_power(state.top, top), sum)};
    }
    return state;
  }

  ORT_EXT_DEVICE void write(Span span, int64_t column, State total) const {
    if (!span.has(0)) return;
    const bool dropped = order.segment_at(span.begin) == kDropped;
    const Real scale = 1 / total.sum;  // Infinite if all are masked, which makes each 0 a NaN.
#pragma unroll 1
    for (; span.has(0); span.skip(kBatch)) {
      int64_t offsets[kBatch];
      Real batch[kBatch];
      load_batch(span, column, offsets, batch);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (span.has(i))
          out[offsets[i]] = narrow<T>(dropped ? 0 : softmax_power(batch[i], total.top) * scale);
      }
    }
  }

 private:
  // Scores past the span are masked.
  ORT_EXT_DEVICE void load_batch(Span span, int64_t column, int64_t (&offsets)[kBatch],
                                 Real (&batch)[kBatch]) const {
    order.next_messages(span, offsets);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      offsets[i] = offsets[i] * width + column;
      batch[i] = select(span.has(i), widen(scores[offsets[i]]), -kInfinity<Real>);
    }
  }
};

}  // namespace

void segment_softmax(Context& context, Stream& stream) {
  SegmentPlan plan = plan_segment_softmax(context);
  const Tensor& scores = context.input(0);
  void* out = context.output(0, scores.shape);
  const bool is_counted = plan.segments.count != kUnknownSize;
  const auto tally = [&] { return suits_tally(plan, 2) && try_tallied_softmax(stream, plan, out); };
  if (!stream.is_captured() && tally()) return;
  const Grouping grouping(stream, plan);
  if (!is_counted && grouping.needs_sort() && tally()) return;

  if (scores.size() > 0) {
    const Order order = grouping.order();
    const Groups groups = grouping.runs(order);
    FloatTypes::visit(plan.type, [&]<class T>(T) {
      const SoftmaxJob<T> job = {order, scores.as<T>(), static_cast<T*>(out), plan.messages.width};
      run_job(stream, grouping, groups, job.width, job);
    });
  }
  if (stream.is_captured() && out != scores.data) tally();
  grouping.report(out, scores.size() * size_of(plan.type));
}

}  // namespace ort_ext::cuda
