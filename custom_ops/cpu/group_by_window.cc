#include "ops/group_by_window.h"

#include "cpu/kernels.h"
#include "cpu/sort.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kTaskKeys = 32 << 10;

// The positions in order of key, then of arrival. A key takes up to three rounds of sorting; no
// hash table is used, so no choice of keys is slow.
const Key* sort_positions(Context& context, std::span<const int64_t> keys) {
  constexpr int kGroupBits = 64 - kPositionBits;
  const auto count = static_cast<int64_t>(keys.size());
  int64_t lowest = keys[0], highest = keys[0];
  for (int64_t key : keys) lowest = std::min(lowest, key), highest = std::max(highest, key);
  const uint64_t spread = static_cast<uint64_t>(highest) - lowest;

  Key *sorted = context.scratch<Key>(count), *spare = context.scratch<Key>(count);
  for (int shift = 0; shift == 0 || (shift < 64 && spread >> shift != 0); shift += kGroupBits) {
    context.parallel_for_ranges(count, kTaskKeys, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t position = shift == 0 ? i : sorted[i].payload();
        sorted[i] = Key::of((static_cast<uint64_t>(keys[position]) - lowest) >> shift, position);
      }
    });
    sort_by_group(context, sorted, spare, count, std::min<uint64_t>(spread >> shift, kMaxSegments));
  }
  return sorted;
}

// A stretch of the sorted positions.
struct Window {
  int64_t begin, size;
};

}  // namespace

void group_by_window(Context& context) {
  const auto [keys, count, window_size] = plan_group_by_window(context);
  const Key* sorted = count > 0 ? sort_positions(context, {keys, keys + count}) : nullptr;

  // A full window is filed under the position that filled it, which puts them in emission order.
  auto* filled_by = context.scratch<int64_t>(count);
  auto* partial = context.scratch<Window>(count);
  std::fill_n(filled_by, count, -1);
  int64_t full_count = 0, partial_count = 0;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    const int64_t key = keys[sorted[begin].payload()];
    while (end < count && end - begin < window_size && keys[sorted[end].payload()] == key) ++end;
    if (end - begin == window_size) {
      filled_by[sorted[end - 1].payload()] = begin;
      ++full_count;
    } else {
      partial[partial_count++] = {begin, end - begin};
    }
  }
  int64_t* full = filled_by;
  for (int64_t position = 0, found = 0; position < count; ++position) {
    full[found] = filled_by[position];
    found += full[found] >= 0;
  }

  const int64_t windows = full_count + partial_count;
  auto* order = static_cast<int64_t*>(context.output(0, {count}));
  auto* offsets = static_cast<int64_t*>(context.output(1, {windows + 1}));
  auto* window_keys = static_cast<int64_t*>(context.output(2, {windows}));
  const auto window = [&, size = window_size](int64_t w) {
    return w < full_count ? Window{full[w], size} : partial[w - full_count];
  };
  offsets[0] = 0;
  for (int64_t w = 0; w < windows; ++w) offsets[w + 1] = offsets[w] + window(w).size;

  const int64_t windows_per_task = kTaskKeys * windows / std::max<int64_t>(count, 1) + 1;
  context.parallel_for_ranges(windows, windows_per_task,
                              [&, keys = keys](int64_t first, int64_t last) {
                                for (int64_t w = first; w < last; ++w) {
                                  const auto [begin, size] = window(w);
                                  for (int64_t i = 0; i < size; ++i)
                                    order[offsets[w] + i] = sorted[begin + i].payload();
                                  window_keys[w] = keys[sorted[begin].payload()];
                                }
                              });
}

ORT_EXT_END_ISA
