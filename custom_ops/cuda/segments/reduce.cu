// SegmentReduce, ScatterReduce and the bags.
#include "cuda/segments/reduce.h"

#include "cuda/kernels.h"
#include "cuda/packet.cuh"
#include "cuda/segments/codes.cuh"
#include "cuda/segments/engine.cuh"
#include "cuda/segments/tally.h"

namespace ort_ext::cuda {
namespace {

// A column is a packet of N elements. The reducer is chosen at run time, once a batch: the loop
// waits on memory, and an instance for each reducer would take four times as long to compile.
template <class T, int N, bool kIsCoded = false>
class ReduceJob {
  using Number = Compute<T>;
  using Row = Packet<T, N>;
  static constexpr int kBatch = 4;

 public:
  static constexpr bool kWritesMessages = false;
  static constexpr int kTotalsBytes = N * sizeof(Number);
  static constexpr int kResidentBlocks = kIsCoded             ? 2
                                         : kTotalsBytes == 4  ? 4
                                         : kTotalsBytes <= 16 ? 3
                                                              : 2;

  struct State {
    Number totals[N];
    int64_t count;
  };

  // With `by_position`, a group is numbered by its first position, and empty ones are not written.
  ReduceJob(const SegmentPlan& plan, const Messages& messages, const Order& order, bool by_position,
            T* out)
      : messages_(messages),
        order_(order),
        by_position_(by_position),
        finish_(plan.finish),
        identity_(identity_of(plan.finish.reduction)),
        messages_per_weight_(messages.messages_per_weight),
        columns_per_weight_(messages.columns_per_weight),
        block_size_(kIsCoded ? messages.codes.block_size : 1),
        base_(static_cast<const T*>(plan.base)),
        out_(out) {}

  ORT_EXT_DEVICE State identity() const {
    State state = {};
#pragma unroll
    for (Number& total : state.totals) total = identity_;
    return state;
  }

  ORT_EXT_DEVICE State combine(State a, const State& b) const {
    visit_reducer(finish_.reduction, [&]<class Reducer>(Reducer) {
#pragma unroll
      for (int j = 0; j < N; ++j) a.totals[j] = Reducer::combine(a.totals[j], b.totals[j]);
    });
    a.count += b.count;
    return a;
  }

  ORT_EXT_DEVICE State fold(Span span, int64_t column) const {
    State state = identity();
#pragma unroll 1
    for (; span.has(0); span.skip(kBatch)) {
      Number values[kBatch][N];
      state.count += load_batch(span, column * N, values);
      visit_reducer(finish_.reduction, [&]<class Reducer>(Reducer) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
          const Number batch = Reducer::combine(Reducer::combine(values[0][j], values[1][j]),
                                                Reducer::combine(values[2][j], values[3][j]));
          state.totals[j] = Reducer::combine(state.totals[j], batch);
        }
      });
    }
    return state;
  }

  // One thread's whole product, from the base and in the messages' order: in any other, finite
  // factors with a finite product can overflow on the way.
  ORT_EXT_DEVICE void multiply_in_order(int64_t group, int64_t column, Span span) const {
    State state = identity();
    if (finish_.start == Start::kBase && span.has(0)) {
      const int64_t segment = by_position_ ? order_.segment_at(group) : group;
      if (segment == kDropped) return;
      const Row base = Row::load(base_ + segment * messages_.width + column * N);
#pragma unroll
      for (int j = 0; j < N; ++j) state.totals[j] = base[j];
    }
#pragma unroll 1
    for (; span.has(0); span.skip(kBatch)) {
      Number values[kBatch][N];
      state.count += load_batch(span, column * N, values);
#pragma unroll
      for (const auto& message : values) {
#pragma unroll
        for (int j = 0; j < N; ++j) state.totals[j] = multiply(state.totals[j], message[j]);
      }
    }
    finish(group, column, state, {finish_.reduction, base_ ? Start::kBaseIfEmpty : finish_.start});
  }

  ORT_EXT_DEVICE void finish(int64_t group, int64_t column, const State& state) const {
    finish(group, column, state, finish_);
  }

 private:
  ORT_EXT_DEVICE void finish(int64_t group, int64_t column, const State& state, Finish how) const {
    const int64_t segment = by_position_ ? order_.segment_at(group) : group;
    if (by_position_ && (state.count == 0 || segment == kDropped)) return;
    const int64_t offset = segment * messages_.width + column * N;
    const Row base = base_ ? Row::load(base_ + offset) : Row{};
    const auto count = count_as<Number>(state.count);
    visit_reducer(finish_.reduction, [&]<class Reducer>(Reducer) {
      Row::of([&](int j) {
        return narrow<T>(cuda::finish<Reducer, T>(how, state.totals[j], count, base[j]));
      }).store(out_ + offset);
    });
  }

  ORT_EXT_INLINE static Number identity_of(Reduction reduction) {
    Number identity = 0;
    visit_reducer(reduction,
                  [&]<class Reducer>(Reducer) { identity = Reducer::template identity<Number>(); });
    return identity;
  }

  // The next weighted messages, from `element` of the row on; the identity in place of those that
  // are padding or past the span. Returns how many are neither.
  ORT_EXT_DEVICE int load_batch(Span span, int64_t element, Number (&values)[kBatch][N]) const {
    int64_t messages[kBatch], rows[kBatch];
    order_.next_messages(span, messages);
    find_rows(messages, rows);
    unsigned counted = 0;  // A bit a message.
    Row data[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      counted |= unsigned{span.has(i) && rows[i] != messages_.padding_row} << i;
      if constexpr (kIsCoded) {
        data[i] = decode<N>(messages_, rows[i], element, block_size_.quotient(element));
      } else {
        data[i] =
            Row::load(static_cast<const T*>(messages_.data) + rows[i] * messages_.width + element);
      }
    }
    const auto fill = [&](auto value) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int j = 0; j < N; ++j) values[i][j] = counted >> i & 1 ? value(i, j) : identity_;
      }
    };
    if (!messages_.weighted) {
      fill([&](int i, int j) { return data[i][j]; });
    } else if (N > 1 && messages_.columns_per_weight == 1) {
      const auto weights = load_weights<N>(messages, element);
      fill([&](int i, int j) { return multiply(data[i][j], weights.packets[i][j]); });
    } else {
      const auto weights = load_weights<1>(messages, columns_per_weight_.quotient(element));
      fill([&](int i, int j) { return multiply(data[i][j], weights.packets[i][0]); });
    }
    return __popc(counted);
  }

  ORT_EXT_DEVICE void find_rows(const int64_t (&messages)[kBatch], int64_t (&rows)[kBatch]) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = messages[i];
    if (!messages_.indices) return;
    look_up(messages_.indices, messages, rows);
#pragma unroll
    for (int64_t& row : rows) row = messages_.row_for(row);
  }

  // kSize weights of each message, from its `first` on.
  template <int kSize>
  ORT_EXT_DEVICE auto load_weights(const int64_t (&messages)[kBatch], int64_t first) const {
    Batch<T, kSize, kBatch> weights;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = messages_per_weight_.quotient(messages[i]);
      weights.packets[i] = Packet<T, kSize>::load(static_cast<const T*>(messages_.weights) +
                                                  row * messages_.weights_per_message + first);
    }
    return weights;
  }

  Messages messages_;
  Order order_;
  bool by_position_;
  Finish finish_;
  Number identity_;
  Divisor messages_per_weight_, columns_per_weight_, block_size_;
  const T* base_;
  T* out_;
};

template <class T>
__global__ void __launch_bounds__(kBlock)
    multiply_groups(ReduceJob<T, 1> job, Groups groups, Divisor columns, const IdSummary* summary) {
  const int64_t group = columns.quotient(thread_index());
  if (group >= groups.count || summary->bad) return;
  job.multiply_in_order(group, columns.remainder(thread_index()),
                        {groups.start(group), groups.start(group + 1), 1});
}

// Whether every row is whole aligned packets, each with one weight or a packet of them.
bool has_whole_packets(const SegmentPlan& plan, const void* out, int packet_size) {
  const Messages& messages = plan.messages;
  const bool weights_fit = !messages.weighted || messages.columns_per_weight % packet_size == 0 ||
                           (messages.columns_per_weight == 1 && is_aligned(messages.weights));
  return messages.width % packet_size == 0 && weights_fit &&
         (messages.codes ? messages.codes.block_size % packet_size == 0
                         : is_aligned(messages.data)) &&
         is_aligned(plan.base) && is_aligned(out);
}

// Where most segments are empty, one fill writes them quicker than a team for each would. False if
// that is not so, or their rows are neither the base's nor zeros.
bool prefill_empty_rows(Stream& stream, const SegmentPlan& plan, void* out) {
  if (!plan.segments.ids || plan.segments.count <= 2 * plan.messages.count) return false;
  const size_t bytes = plan.segments.count * plan.messages.width * size_of(plan.type);
  if (plan.base) {
    if (plan.base != out)
      check(cudaMemcpyAsync(out, plan.base, bytes, cudaMemcpyDeviceToDevice, stream.handle()));
    return true;
  }
  if (plan.finish.reduction == Reduction::kProd) return false;
  if (plan.finish.orders() && plan.finish.start == Start::kExtreme) return false;
  check(cudaMemsetAsync(out, 0, bytes, stream.handle()));
  return true;
}

__global__ void space_evenly(int64_t count, int64_t step, int64_t* offsets) {
  if (thread_index() < count) offsets[thread_index()] = thread_index() * step;
}

void reduce_by_groups(Stream& stream, const SegmentPlan& plan, const Grouping& grouping,
                      void* out) {
  const bool by_position = prefill_empty_rows(stream, plan, out);
  if (by_position && plan.messages.count == 0) return;

  // If only the rows matter, the sort can carry them, which saves a scattered load a message.
  Messages messages = plan.messages;
  const bool label_rows = grouping.needs_sort() && messages.indices && !messages.weighted &&
                          messages.rows <= kMaxMessages;
  if (label_rows) messages.indices = {};
  const Order order = grouping.order(label_rows);
  const Groups groups = by_position ? grouping.runs(order) : grouping.segments(order);

  SegmentTypes::visit(plan.type, [&]<class T>(T) {
    if (plan.finish.reduction == Reduction::kProd) {
      const ReduceJob<T, 1> job(plan, messages, order, by_position, static_cast<T*>(out));
      return stream.launch(multiply_groups<T>, thread_for_each(groups.count * messages.width), job,
                           groups, Divisor(messages.width), grouping.on_device());
    }
    visit_packet_size<T>(has_whole_packets(plan, out, kPacketSize<T>), [&]<class Size>(Size) {
      const auto run = [&]<bool kIsCoded>() {
        const ReduceJob<T, Size::value, kIsCoded> job(plan, messages, order, by_position,
                                                      static_cast<T*>(out));
        run_job(stream, grouping, groups, messages.width / Size::value, job);
      };
      messages.codes ? run.template operator()<std::is_same_v<T, float>>()
                     : run.template operator()<false>();
    });
  });
}

}  // namespace

void reduce_segments(Context& context, Stream& stream, SegmentPlan plan) {
  if (plan.bag_axes) {
    int64_t* offsets = stream.scratch<int64_t>(plan.segments.count);
    stream.launch(space_evenly, thread_for_each(plan.segments.count), plan.segments.count,
                  plan.bag_length(), offsets);
    plan.segments.offsets = {offsets, DType::kInt64};
  }
  void* out = nullptr;
  const auto tallies = [&] {
    if (out || stream.is_captured() || !suits_tally(plan, 1)) return false;
    out = context.output(0, plan.output_shape());
    return try_tallied_reduction(stream, plan, out);
  };
  if (tallies()) return;
  const Grouping grouping(stream, plan);
  if (grouping.needs_sort() && tallies()) return;  // The number of segments may be new.

  if (!out) out = context.output(0, plan.output_shape());
  const int64_t size = plan.segments.count * plan.messages.width;
  if (size > 0) reduce_by_groups(stream, plan, grouping, out);
  if (stream.is_captured() && out != plan.base && suits_tally(plan, 1))
    try_tallied_reduction(stream, plan, out);
  grouping.report(out, size * size_of(plan.type));
}

void segment_reduce(Context& context, Stream& stream) {
  reduce_segments(context, stream, plan_segment_reduce(context));
}

void scatter_reduce(Context& context, Stream& stream) {
  reduce_segments(context, stream, plan_scatter_reduce(context));
}

void embedding_bag(Context& context, Stream& stream) {
  reduce_segments(context, stream, plan_embedding_bag(context));
}

void padded_bag(Context& context, Stream& stream) {
  reduce_segments(context, stream, plan_padded_bag(context));
}

void quantized_bag(Context& context, Stream& stream) {
  reduce_segments(context, stream, plan_quantized_bag(context));
}

}  // namespace ort_ext::cuda
