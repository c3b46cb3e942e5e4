// A radix sort, and the two steps of each of its passes.
#pragma once

#include "core/context.h"
#include "cpu/vector.h"
#include "ops/segments.h"

ORT_EXT_BEGIN_ISA

// A group in the upper bits, above a position or a row.
struct Key {
  uint64_t bits;

  static Key of(uint64_t group, uint64_t payload) { return {group << kPositionBits | payload}; }
  int32_t group() const { return static_cast<int32_t>(bits >> kPositionBits); }
  int64_t payload() const { return static_cast<int64_t>(bits & (kMaxMessages - 1)); }
};

inline constexpr int kMaxDigitBits = 11;  // More open cache lines than this and the writes stall.

struct Digit {
  int shift;
  uint64_t mask = ~uint64_t{0};

  uint64_t of(uint64_t bits) const { return bits >> shift & mask; }
};

// Both steps prefetch as many words from `upcoming` as they read.

// Adds 1 to counts[digit] for each word.
void count_digits(std::span<const uint64_t> words, Digit digit, int64_t* counts,
                  const void* upcoming);

// Copies each key to to[next[digit]++].
void distribute(std::span<const Key> keys, Digit digit, int64_t* next, Key* to,
                const void* upcoming);

inline std::span<const uint64_t> words_of(std::span<const Key> keys) {
  return {reinterpret_cast<const uint64_t*>(keys.data()), keys.size()};
}

// Sorts by group, stably, in time linear in `count`. No group exceeds `largest_group`. The sorted
// keys end up in `keys`, which may trade places with `spare`.
void sort_by_group(Context& context, Key*& keys, Key*& spare, int64_t count, int64_t largest_group);

ORT_EXT_END_ISA
