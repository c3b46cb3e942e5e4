// A stable sort by key puts each window's elements side by side. One scan over three marks an
// element then numbers the windows and places the elements.
#include "ops/group_by_window.h"

#include "cuda/kernels.h"
#include "cuda/sort.h"
#include "cuda/team.cuh"

namespace ort_ext::cuda {
namespace {

// In the keys' order, but unsigned.
ORT_EXT_DEVICE uint64_t ordinal(int64_t key) {
  return static_cast<uint64_t>(key) ^ uint64_t { 1 } << 63;
}

// Both only rise from 0.
struct KeyRange {
  unsigned long long highest, inverse_of_lowest;
};

__global__ void find_key_range(GroupByWindowPlan plan, Team block, KeyRange* range) {
  const auto widest = [](KeyRange a, KeyRange b) {
    return KeyRange{at_least(a.highest, b.highest),
                    at_least(a.inverse_of_lowest, b.inverse_of_lowest)};
  };
  KeyRange seen = {0, 0};
#pragma unroll 4
  for (int64_t i = thread_index(); i < plan.count; i += thread_count()) {
    seen = widest(seen, {ordinal(plan.keys[i]), ~ordinal(plan.keys[i])});
  }
  seen = block.merge(seen, KeyRange{0, 0}, widest);
  if (threadIdx.x != 0) return;
  atomicMax(&range->highest, seen.highest);
  atomicMax(&range->inverse_of_lowest, seen.inverse_of_lowest);
}

// Labels each entry with its key's bits from `shift` up. The first round also makes the entries.
__global__ void label_entries(GroupByWindowPlan plan, uint64_t lowest, int shift,
                              uint64_t* entries) {
  const int64_t i = thread_index();
  if (i >= plan.count) return;
  const int64_t position = shift == 0 ? i : Entry::position(entries[i]);
  entries[i] = Entry::make((ordinal(plan.keys[position]) - lowest) >> shift, position);
}

__global__ void gather_keys(GroupByWindowPlan plan, const uint64_t* entries, int64_t* keys) {
  const int64_t i = thread_index();
  if (i < plan.count) keys[i] = plan.keys[Entry::position(entries[i])];
}

struct Sorted {
  const uint64_t* entries;
  const int64_t* keys;
  int64_t count, window_size;

  struct Member {
    int64_t rank;  // In its window.
    bool window_fills, is_last;
  };

  ORT_EXT_DEVICE Member member(int64_t i) const {
    const int64_t key = keys[i];
    const int64_t first = first_where(0, i, [&](int64_t at) { return keys[at] == key; });
    const int64_t rank = (i - first) % window_size, to_come = window_size - 1 - rank;
    return {rank, to_come < count - i && keys[i + to_come] == key,
            to_come == 0 || i + 1 == count || keys[i + 1] != key};
  }
};

Sorted sort_by_key(Stream& stream, const GroupByWindowPlan& plan) {
  auto* found = stream.zeroed_scratch<KeyRange>();
  stream.launch(find_key_range, threads_sharing(plan.count), plan, Team(0, kBlockBits), found);
  const KeyRange range = stream.read(found);
  const uint64_t lowest = ~range.inverse_of_lowest;
  const int bits = std::max(static_cast<int>(std::bit_width(range.highest - lowest)), 1);

  const Grid grid = thread_for_each(plan.count);
  Entries entries(stream, plan.count);
  for (int shift = 0; shift < bits; shift += Entry::kLabelBits) {
    stream.launch(label_entries, grid, plan, lowest, shift, entries.current);
    entries.sort(stream, std::min(bits - shift, Entry::kLabelBits));
  }
  auto* keys = reinterpret_cast<int64_t*>(entries.spare);
  stream.launch(gather_keys, grid, plan, entries.current, keys);
  return {entries.current, keys, plan.count, plan.window_size};
}

// Three runs of one array. After the scan each holds how many marks come before it in the array.
struct Marks {
  int64_t* fills_window;                             // By arrival.
  int64_t *ends_partial_window, *in_partial_window;  // By sorted position.
};

__global__ void mark(Sorted sorted, Marks marks) {
  const int64_t i = thread_index();
  if (i >= sorted.count) return;
  const Sorted::Member member = sorted.member(i);
  marks.fills_window[Entry::position(sorted.entries[i])] = member.window_fills && member.is_last;
  marks.ends_partial_window[i] = !member.window_fills && member.is_last;
  marks.in_partial_window[i] = !member.window_fills;
}

__global__ void emit(Sorted sorted, Marks before, int64_t* order, int64_t* offsets,
                     int64_t* window_keys) {
  const int64_t i = thread_index();
  if (i > sorted.count) return;
  const int64_t full_windows = before.ends_partial_window[0], windows = before.in_partial_window[0];
  if (i == sorted.count) {
    offsets[windows] = sorted.count;
    return;
  }
  const Sorted::Member member = sorted.member(i);
  int64_t window, slot;
  if (member.window_fills) {
    const uint64_t last = sorted.entries[i - member.rank + sorted.window_size - 1];
    window = before.fills_window[Entry::position(last)];
    slot = window * sorted.window_size + member.rank;
  } else {
    window = before.ends_partial_window[i];
    slot = full_windows * sorted.window_size + before.in_partial_window[i] - windows;
  }
  order[slot] = Entry::position(sorted.entries[i]);
  if (member.rank != 0) return;
  offsets[window] = slot;
  window_keys[window] = sorted.keys[i];
}

}  // namespace

void group_by_window(Context& context, Stream& stream) {
  const GroupByWindowPlan plan = plan_group_by_window(context);
  const auto output = [&](size_t index, int64_t size) {
    return static_cast<int64_t*>(context.output(index, {size}));
  };
  int64_t* order = output(0, plan.count);
  if (plan.count == 0) {
    output(2, 0);
    return check(cudaMemsetAsync(output(1, 1), 0, sizeof(int64_t), stream.handle()));
  }

  const Sorted sorted = sort_by_key(stream, plan);
  int64_t* all_marks = stream.scratch<int64_t>(3 * plan.count);
  const Marks marks = {all_marks, all_marks + plan.count, all_marks + 2 * plan.count};
  stream.launch(mark, thread_for_each(plan.count), sorted, marks);
  exclusive_sum(stream, all_marks, 3 * plan.count);
  const int64_t windows = stream.read(marks.in_partial_window);
  int64_t* offsets = output(1, windows + 1);
  stream.launch(emit, thread_for_each(plan.count + 1), sorted, marks, order, offsets,
                output(2, windows));
}

}  // namespace ort_ext::cuda
