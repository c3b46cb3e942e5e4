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

void skip_padding(uint64_t padding_row, Block& block) {
  uint64_t *rows = block.rows.edit(), *weight_rows = block.weight_rows.edit();
  int kept = 0;
  for (int run = 0, i = 0; run < block.runs; ++run) {
    for (; i < block.start[run + 1]; ++i) {
      rows[kept] = rows[i];
      weight_rows[kept] = weight_rows[i];
      kept += rows[i] != padding_row;
    }
    block.start[run + 1] = kept;
  }
}

// Lists each place in [1, count) where the words differ above their lowest `shift` bits.
int find_changes(const uint64_t* words, int count, int shift, int32_t* places) {
  using Words = VectorOf<uint64_t>;
  using Places = VectorOf<int32_t>;
  constexpr int kGroup = 32;
  static_assert(kGroup <= kAhead);
  // Apart, the two loops are a third faster.
  uint32_t changes[kBlock / kGroup];
  const int groups = static_cast<int>(divide_up(count - 1, kGroup));
  const Words upper_bits(~uint64_t{0} << shift);
  for (int group = 0; group < groups; ++group, words += kGroup) {
    uint64_t same = 0;
#pragma GCC unroll 16
    for (int i = 0; i < kGroup; i += Words::kLanes) {
      const auto change = hn::Xor(load<Words>(words + i).raw, load<Words>(words + i + 1).raw);
      same |=
          hn::BitsFromMask(Words::Tag(), (Words(hn::And(change, upper_bits.raw)) == Words(0)).raw)
          << i;
    }
    changes[group] = static_cast<uint32_t>(~same);
  }
  if (const int rest = (count - 1) % kGroup) changes[groups - 1] &= (1u << rest) - 1;

  Places place = hn::Iota(Places::Tag(), 1);
  int found = 0;
  for (int group = 0; group < groups; ++group) {
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; i += Places::kLanes, place = place + Places(Places::kLanes)) {
      const uint64_t bits = changes[group] >> i & ((1u << Places::kLanes) - 1);
      const auto mask = hn::LoadMaskBits(Places::Tag(), reinterpret_cast<const uint8_t*>(&bits));
      store(Places(hn::Compress(place.raw, mask)), places + found);
      found += std::popcount(bits);
    }
  }
  return found;
}

}  // namespace

int64_t Order::segment_at(int64_t position) const {
  return keys_ ? keys_[position].group() : ids_[position];
}

int64_t Order::offset(int64_t segment) const {
  return segment < plan_.segments.count ? plan_.segments.offsets[segment] : count_;
}

Chunk Order::run_around(int64_t position) const {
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
    const Chunk run = run_around(at + size - 1);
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

bool Order::find_runs_by_id(const Chunk& chunk, Block& block) const {
  const int shift = keys_ ? kPositionBits : 0;
  IndexBlock ids;
  ids.read({0, ids_}, chunk.begin, count_, block.length);
  block.start[0] = 0;
  const int runs = block.runs = 1 + find_changes(ids.values, block.length, shift, block.start + 1);

  // If the runs' ids rise and stay within the chunk, every id is good.
  uint64_t lowest = chunk.first_segment;
  for (int run = 0; run < runs; ++run) {
    const uint64_t segment = ids.values[block.start[run]] >> shift;
    if (segment < lowest || segment >= static_cast<uint64_t>(chunk.end_segment)) return false;
    block.segment[run] = static_cast<int32_t>(segment);
    lowest = segment + 1;
  }
  return true;
}

void Order::find_runs_by_offset(const Chunk& chunk, Block& block) const {
  const int64_t begin = chunk.begin, end = begin + block.length, last = plan_.segments.count - 1;
  const IndexArray offsets = plan_.segments.offsets;
  int runs = 0;
  for (int64_t bag = chunk.first_segment, start = begin; start < end; ++bag) {
    const int64_t next = bag < last ? offsets[bag + 1] : end;
    block.segment[runs] = static_cast<int32_t>(bag);
    block.start[runs] = static_cast<int32_t>(start - begin);
    runs += next > start;
    start = next;
  }
  block.runs = runs;
  prefetch_bytes(offsets.address_of(block.segment[runs - 1]), kCacheLine, runs * sizeof(int64_t));
}

bool Order::read(const Chunk& chunk, Block& block) const {
  block.length = block_size(chunk.begin, chunk.end);
  if (plan_.segments.offsets) {
    find_runs_by_offset(chunk, block);
  } else if (!find_runs_by_id(chunk, block)) {
    return false;
  }
  block.upcoming_ids = ids_ ? ids_.address_of(chunk.begin + block.length) : block.start;
  const bool more_follow = chunk.begin + block.length < chunk.end;
  block.is_cut = more_follow && block.runs == 1;
  if (more_follow && block.runs > 1) block.length = block.start[--block.runs];
  block.start[block.runs] = block.length;

  keys_ ? block.find(plan_, {keys_ + chunk.begin, keys_ + count_}, block.length)
        : block.find(plan_, chunk.begin, block.length);
  if (plan_.messages.padding_row >= 0) {
    if (!block.rows.check()) return false;
    skip_padding(plan_.messages.padding_row, block);
  }
  return true;
}

ORT_EXT_END_ISA
