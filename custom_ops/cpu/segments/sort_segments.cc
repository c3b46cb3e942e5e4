#include <utility>

#include "core/lazy.h"
#include "cpu/kernels.h"
#include "cpu/segments/sorting.h"

ORT_EXT_BEGIN_ISA
namespace {

struct Outputs {
  int32_t* ids;
  int64_t* order;
  IndexArray indices;  // Set if a key's payload is a position in these, and not yet the answer.

  Outputs(Context& context, int64_t count, IndexArray indices)
      : ids(static_cast<int32_t*>(context.output(0, {count}))),
        order(static_cast<int64_t*>(context.output(1, {count}))),
        indices(indices) {}

  // The keys may lie in `order`.
  template <class KeyAt>
  void write(int64_t begin, int64_t end, KeyAt key_at) const {
    const auto [to_ids, to_order, names] = *this;
    for (int64_t i = begin; i < end; ++i) to_ids[i] = key_at(i).group();
    for (int64_t i = begin; i < end; ++i) {
      to_order[i] = names ? names[key_at(i).payload()] : key_at(i).payload();
    }
  }
};

template <class KeyAt>
void write_all(Context& context, int64_t count, IndexArray indices, KeyAt key_at) {
  const Outputs outputs(context, count, indices);
  context.parallel_for_ranges(
      count, kTaskIds, [&](int64_t begin, int64_t end) { outputs.write(begin, end, key_at); });
}

// Each bucket is sorted into the output, and unpacked there while it is in the cache.
void write_buckets(Context& context, const Buckets& buckets, IndexArray indices) {
  const Outputs outputs(context, buckets.start(buckets.count()), indices);
  auto* keys = reinterpret_cast<Key*>(outputs.order);
  context.parallel_for_ranges(buckets.count(), 1, [&](int64_t first, int64_t end) {
    for (int64_t bucket = first; bucket < end; ++bucket) {
      buckets.sort(bucket, keys + buckets.start(bucket));
      outputs.write(buckets.start(bucket), buckets.start(bucket + 1),
                    [=](int64_t i) { return keys[i]; });
    }
  });
}

struct State final : NodeState {
  bool has_constant_ids = false, has_constant_indices = false;
  Lazy<std::vector<Key>> keys;
};

}  // namespace

std::unique_ptr<NodeState> prepare_sort_segments(const NodeInfo& node) {
  auto state = std::make_unique<State>();
  state->has_constant_ids = node.is_constant(0) && node.is_constant(1);
  state->has_constant_indices = node.is_constant(2);
  return state;
}

void sort_segments(Context& context) {
  SegmentPlan plan = plan_sort_segments(context);
  settle_counts(context, plan);
  const int64_t count = plan.messages.count;
  IndexArray indices = context.input(2).indices();
  if (are_sorted(context, plan)) {
    const IndexArray ids = plan.segments.ids;
    return write_all(context, count, indices, [=](int64_t i) { return Key::of(ids[i], i); });
  }
  // Indices that fit travel in the keys, which saves reading them in a random order.
  if (indices &&
      is_flawless(context, count, [=](int64_t i) { return indices[i] >> kPositionBits; })) {
    plan.messages.indices = std::exchange(indices, {});
    plan.messages.rows = kMaxMessages;
  }
  const State& state = context.state<State>();
  if (state.has_constant_ids && (state.has_constant_indices || !context.input(2))) {
    const std::vector<Key>& keys = state.keys.get([&] {
      const std::span<const Key> sorted = sort_messages(context, plan);
      return std::vector(sorted.begin(), sorted.end());
    });
    return write_all(context, std::ssize(keys), indices, [&](int64_t i) { return keys[i]; });
  }
  if (plan.segments.negative_ids != NegativeIds::kDrop) {
    if (const std::optional<Buckets> buckets = first_of_two_passes(context, plan)) {
      return write_buckets(context, *buckets, indices);
    }
  }
  const std::span<const Key> keys = sort_messages(context, plan);
  write_all(context, std::ssize(keys), indices, [=](int64_t i) { return keys[i]; });
}

ORT_EXT_END_ISA
