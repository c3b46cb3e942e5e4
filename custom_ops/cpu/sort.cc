#include "cpu/sort.h"

#include <utility>

#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int kMaxDigitBits = 11;  // More open cache lines than this and the writes stall.
constexpr int64_t kPartKeys = 16 << 10;
constexpr int64_t kMaxParts = 64;

struct Digit {
  int shift;
  uint64_t mask;

  uint64_t of(Key key) const { return key.bits >> shift & mask; }
};

void count_digits(std::span<const Key> keys, Digit digit, int64_t* __restrict counts) {
  std::fill_n(counts, digit.mask + 1, 0);
#pragma GCC unroll 4
  for (Key key : keys) ++counts[digit.of(key)];
}

void distribute(std::span<const Key> keys, Digit digit, int64_t* __restrict next,
                Key* __restrict to) {
#pragma GCC unroll 4
  for (Key key : keys) {
    Key* place = to + next[digit.of(key)]++;
    *place = key;
    prefetch(place, kCacheLine);
  }
}

}  // namespace

// A radix sort, lowest digit first. Each part of the input has its own counters, so the work is
// even however the groups are skewed.
void sort_by_group(Context& context, Key*& keys, Key*& spare, int64_t count,
                   int64_t largest_group) {
  const int bits = std::bit_width(static_cast<uint64_t>(largest_group));
  if (bits == 0 || count < 2) return;
  const int widest =
      std::clamp<int>(std::bit_width(static_cast<uint64_t>(count)), 4, kMaxDigitBits);
  const int digit_bits = static_cast<int>(divide_up(bits, divide_up(bits, widest)));
  const int64_t buckets = int64_t{1} << digit_bits;
  const int64_t parts = std::clamp<int64_t>(count / kPartKeys, 1, kMaxParts);
  int64_t* counters = context.scratch<int64_t>(parts * buckets);
  const auto part_of = [&](int64_t part) {
    return std::span<const Key>(keys + count * part / parts, keys + count * (part + 1) / parts);
  };

  for (int done = 0; done < bits; done += digit_bits) {
    const Digit digit = {kPositionBits + done, static_cast<uint64_t>(buckets - 1)};
    context.parallel_for(parts, [&](int64_t part) {
      count_digits(part_of(part), digit, counters + part * buckets);
    });
    for (int64_t bucket = 0, start = 0; bucket < buckets; ++bucket) {
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t keys_here = std::exchange(counters[part * buckets + bucket], start);
        start += keys_here;
      }
    }
    context.parallel_for(parts, [&](int64_t part) {
      distribute(part_of(part), digit, counters + part * buckets, spare);
    });
    std::swap(keys, spare);
  }
}

ORT_EXT_END_ISA
