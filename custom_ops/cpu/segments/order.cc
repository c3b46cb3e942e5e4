#include "cpu/segments/order.h"

ORT_EXT_BEGIN_ISA
namespace {

// The last of 0, 1, ... limit for which `holds` is true, given that it is for 0 and then turns
// false for good. It gallops, since the answer is usually small.
template <class Predicate>
int64_t last_where(int64_t limit, Predicate holds) {
  int64_t last = 0, step = 1;
  for (; last + step <= limit && holds(last + step); step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) {
    if (last + step <= limit && holds(last + step)) last += step;
  }
  return last;
}

void skip_padding(int64_t padding_row, Block& block) {
  int kept = 0;
  for (int run = 0, i = 0; run < block.runs; ++run) {
    for (; i < block.start[run + 1]; ++i) {
      block.row[kept] = block.row[i];
      block.first_weight[kept] = block.first_weight[i];
      kept += block.row[i] != padding_row;
    }
    block.start[run + 1] = kept;
  }
}

}  // namespace

int64_t Order::segment_at(int64_t position) const {
  return keys_ ? keys_[position].group() : plan_.segments.ids[position];
}

int64_t Order::offset(int64_t segment) const {
  return segment < plan_.segments.count ? plan_.segments.offsets[segment] : count_;
}

Stretch Order::run_around(int64_t position) const {
  if (plan_.segments.offsets) {
    const int64_t bag =
        last_where(plan_.segments.count, [&](int64_t b) { return offset(b) <= position; });
    return {offset(bag), offset(bag + 1), bag, bag + 1};
  }
  const int64_t segment = segment_at(position);
  const auto same = [&](int64_t other) { return segment_at(other) == segment; };
  return {position - last_where(position, [&](int64_t i) { return same(position - i); }),
          position + 1 +
              last_where(count_ - 1 - position, [&](int64_t i) { return same(position + i); }),
          segment, scalar::add<int64_t>(segment, 1)};
}

bool Order::split(int64_t size, std::vector<Task>& tasks) const {
  int64_t at = 0, next_segment = 0;
  while (count_ - at > size) {
    const Stretch run = run_around(at + size - 1);
    const int64_t segment = run.first_segment, length = run.end - run.begin;
    if (run.begin < at || segment < next_segment || segment >= plan_.segments.count) return false;
    if (length <= size) {
      tasks.push_back({{at, run.end, next_segment, segment + 1}, false});
    } else {
      tasks.push_back({{at, run.begin, next_segment, segment}, false});
      const int64_t piece = divide_up(length, divide_up(length, size));
      for (at = run.begin; at < run.end; at += piece) {
        tasks.push_back({{at, std::min(at + piece, run.end), segment, segment + 1}, true});
      }
    }
    at = run.end;
    next_segment = segment + 1;
  }
  tasks.push_back({{at, count_, next_segment, plan_.segments.count}, false});
  return true;
}

bool Order::find_runs_by_id(const Stretch& stretch, Block& block) const {
  using V = VectorOf<int32_t>;
  const int length = block.length;
  alignas(kCacheLine) int32_t buffer[V::kLanes + kBlock + V::kLanes];
  int32_t* ids = buffer + V::kLanes;
  if (const Key* keys = keys_) {
    for (int i = 0; i < length; ++i) ids[i] = keys[stretch.begin + i].group();
  } else if (!read_segments({plan_.segments.count, plan_.segments.ids}, stretch.begin, length,
                            ids)) {
    return false;
  }
  if (ids[0] < stretch.first_segment || ids[length - 1] >= stretch.end_segment) return false;
  ids[-1] = -1;
  store(V(ids[length - 1]), ids + length);

  V position = hn::Iota(V::Tag(), 0), lowest_rise(0);
  int runs = 0;
  for (int i = 0; i < length; i += V::kLanes, position = position + V(V::kLanes)) {
    const V id = load<V>(ids + i), rise = id - load<V>(ids + i - 1);
    const auto starts = rise > V(0);
    store(V(hn::Compress(position.raw, starts.raw)), block.start + runs);
    store(V(hn::Compress(id.raw, starts.raw)), block.segment + runs);
    runs += starts.count();
    lowest_rise = at_most(lowest_rise, rise);
  }
  block.runs = runs;
  return !any(lowest_rise < V(0));
}

void Order::find_runs_by_offset(const Stretch& stretch, Block& block) const {
  const int64_t begin = stretch.begin, end = begin + block.length;
  int runs = 0;
  for (int64_t bag = stretch.first_segment, start = begin; start < end; ++bag) {
    const int64_t next = offset(bag + 1);
    block.segment[runs] = static_cast<int32_t>(bag);
    block.start[runs] = static_cast<int32_t>(start - begin);
    runs += next > start;
    start = next;
  }
  block.runs = runs;
}

bool Order::read(const Stretch& stretch, Block& block) const {
  block.length = static_cast<int>(std::min<int64_t>(kBlock, stretch.end - stretch.begin));
  if (plan_.segments.offsets) {
    find_runs_by_offset(stretch, block);
  } else if (!find_runs_by_id(stretch, block)) {
    return false;
  }
  const bool more_follow = stretch.begin + block.length < stretch.end;
  block.is_cut = more_follow && block.runs == 1;
  if (more_follow && block.runs > 1) block.length = block.start[--block.runs];
  block.start[block.runs] = block.length;

  if (keys_) {
    block.find(plan_.messages, {keys_ + stretch.begin, keys_ + count_}, block.length);
  } else if (!block.find(plan_, stretch.begin, count_, block.length)) {
    return false;
  }
  if (plan_.messages.padding_row >= 0) skip_padding(plan_.messages.padding_row, block);
  return true;
}

ORT_EXT_END_ISA
