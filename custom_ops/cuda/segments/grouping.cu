#include "cuda/segments/grouping.cuh"

#include "cuda/team.cuh"

namespace ort_ext::cuda {
namespace {

constexpr int kBatch = 4;

// Calls visit(positions) for this thread's share of [0, count). The last may come more than once.
template <class Visit>
ORT_EXT_DEVICE void for_each_batch(int64_t count, Visit visit) {
#pragma unroll 1
  for (Span span = {thread_index(), count, thread_count()}; span.has(0); span.skip(kBatch)) {
    int64_t positions[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) positions[i] = at_most(span[i], count - 1);
    visit(positions);
  }
}

ORT_EXT_DEVICE bool has_bad_index(const Messages& messages, int64_t count) {
  bool bad = false;
  for_each_batch(messages.indices ? count : 0, [&](const auto& positions) {
    int64_t indices[kBatch] = {};
    look_up(messages.indices, positions, indices);
#pragma unroll
    for (int64_t index : indices) bad |= messages.row_for(index) < 0;
  });
  return bad;
}

__global__ void inspect_ids(Messages messages, Order given, Team block, bool must_be_sorted,
                            IdSummary* summary) {
  bool bad = has_bad_index(messages, messages.count), unsorted = false;
  int64_t segments = 0;
  for_each_batch(messages.count, [&](const auto& positions) {
    int64_t pairs[2 * kBatch], ids[2 * kBatch] = {};
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) pairs[i] = at_least<int64_t>(positions[i / 2] - i % 2, 0);
    look_up(given.segments.ids, pairs, ids);
#pragma unroll
    for (int i = 0; i < 2 * kBatch; i += 2) {
      const int64_t segment = given.label_for(ids[i]);
      bad |= segment < 0;
      unsorted |= segment < given.label_for(ids[i + 1]);
      if (segment != kDropped) segments = at_least(segments, segment + 1);
    }
  });
  bad = block.any(bad);
  unsorted = block.any(unsorted);
  segments = block.merge(segments, int64_t{0}, [](int64_t a, int64_t b) { return at_least(a, b); });
  if (threadIdx.x != 0) return;
  if (bad || (unsorted && must_be_sorted)) atomicOr(&summary->bad, 1u);
  if (unsorted) atomicOr(&summary->unsorted, 1u);
  atomicMax(&summary->segments, static_cast<unsigned>(segments));
}

__global__ void inspect_offsets(Messages messages, Groups bags, IdSummary* summary) {
  const int64_t used = clamp(bags.start(bags.count), int64_t{0}, messages.count);
  bool bad = has_bad_index(messages, used);
  for (int64_t bag = thread_index(); bag < bags.known_starts; bag += thread_count()) {
    const int64_t offset = bags.starts[bag];
    bad |= bag == 0 ? offset != 0 : offset < bags.starts[bag - 1] || offset > messages.count;
  }
  if (__syncthreads_or(bad) && threadIdx.x == 0) atomicOr(&summary->bad, 1u);
}

__global__ void make_entries(Messages messages, Order given, bool label_rows, uint64_t* entries) {
  const int64_t e = thread_index();
  if (e >= messages.count) return;
  entries[e] =
      Entry::make(given.segment_at(e), label_rows ? messages.row_for(messages.indices[e]) : e);
}

// A search for each start, so that neither a long segment nor a long gap holds up a thread.
__global__ void find_segment_starts(Order order, int64_t messages, int64_t* starts) {
  const int64_t segment = thread_index();
  if (segment > order.segments.count) return;
  starts[segment] =
      first_where(0, messages, [&](int64_t at) { return order.segment_at(at) >= segment; });
}

// Group p is the run that starts at position p, or empty if none does.
__global__ void find_run_starts(Order order, int64_t messages, int64_t* starts) {
  const int64_t position = thread_index();
  if (position >= messages) return;
  const int64_t previous = position == 0 ? -1 : order.segment_at(position - 1);
  const auto is_later = [&](int64_t at) { return order.segment_at(at) > previous; };
  int64_t reach = 1;  // Most runs are short.
  while (position + reach <= messages && !is_later(position + reach - 1)) reach *= 2;
  starts[position] =
      first_where(position + reach / 2, at_most(position + reach - 1, messages), is_later);
}

}  // namespace

Grouping::Grouping(Stream& stream, SegmentPlan& plan, Waiting waiting)
    : stream_(stream),
      plan_(plan),
      summary_(stream.zeroed_scratch<IdSummary>()),
      may_wait_(waiting == kAsNeeded && !stream.is_captured() && !plan.hints.are_checked) {
  const Messages& messages = plan.messages;
  const bool is_counted = plan.segments.count != kUnknownSize;
  if (plan.segments.offsets) {
    const Groups bags = segments({});
    stream.launch(inspect_offsets, threads_sharing(std::max(messages.count, bags.known_starts)),
                  messages, bags, summary_);
  } else {
    Order given = {plan.segments};
    if (!is_counted) given.segments.count = kMaxSegments;
    stream.launch(inspect_ids, threads_sharing(messages.count), messages, given,
                  Team(0, kBlockBits), plan.hints.are_sorted, summary_);
    needs_sort_ = !plan.hints.are_sorted;
  }
  // Waiting now may save a sort or a large output. Otherwise the device had better get its work
  // first.
  has_waited_ = !is_counted || (may_wait_ && (needs_sort_ || plan.has_large_output()));
  if (!has_waited_) return;
  const IdSummary found = wait_for_summary();
  if (!is_counted) plan.segments.count = found.segments;
  needs_sort_ = found.unsorted;
}

Order Grouping::order(bool label_rows) const {
  Order order = {plan_.segments};
  if (!needs_sort_) return order;
  Entries entries(stream_, plan_.messages.count);
  stream_.launch(make_entries, thread_for_each(entries.count), plan_.messages, order, label_rows,
                 entries.current);
  entries.sort(stream_, bits_for(plan_.segments.count + 1));
  order.entries = entries.current;
  return order;
}

Groups Grouping::segments(const Order& order) const {
  const Segments& segments = plan_.segments;
  const int64_t count = segments.count, messages = plan_.messages.count;
  if (segments.offsets)
    return {count, segments.offsets, count + segments.has_last_offset, messages};
  int64_t* starts = stream_.scratch<int64_t>(count + 1);
  stream_.launch(find_segment_starts, thread_for_each(count + 1), order, messages, starts);
  return {count, {starts, DType::kInt64}, count + 1, messages};
}

Groups Grouping::runs(const Order& order) const {
  const int64_t messages = plan_.messages.count;
  if (plan_.segments.count <= messages) {
    Groups groups = segments(order);
    ++groups.count;
    return groups;
  }
  int64_t* starts = stream_.scratch<int64_t>(messages);
  stream_.launch(find_run_starts, thread_for_each(messages), order, messages, starts);
  return {messages, {starts, DType::kInt64}, messages, messages};
}

void Grouping::report(void* out, int64_t bytes) const {
  if (has_waited_) return;
  may_wait_ ? void(wait_for_summary()) : spoil_if_bad(stream_, summary_, out, bytes);
}

IdSummary Grouping::wait_for_summary() const {
  const IdSummary found = stream_.read(summary_);
  if (found.bad) fail_as_on_cpu();
  return found;
}

void Grouping::fail_as_on_cpu() const {
  SegmentPlan plan = plan_;
  const HostIndices ids = stream_.on_host(plan.segments.ids, plan.messages.count),
                    offsets = stream_.on_host(plan.segments.offsets,
                                              plan.segments.count + plan.segments.has_last_offset),
                    indices = stream_.on_host(plan.messages.indices, plan.messages.count);
  plan.segments.ids = ids, plan.segments.offsets = offsets, plan.messages.indices = indices;
  fail_on_bad_index(plan);
}

}  // namespace ort_ext::cuda
