// The rows of one value in one tile, and what the loops over them share.
#pragma once

#include <span>

#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA

// Dense layers take rows in blocks that divide this, so a tile has room for a multiple of it.
inline constexpr int kRowStep = 24, kMaxTileRows = 4 * kRowStep;

// Rows are named one by one, so that looking them up or slicing them copies nothing. Past a tile's
// last row, up to a multiple of kRowStep, the addresses are still good to read.
template <class N>
struct Rows {
  const N** at;
  int64_t width;
  bool is_packed;  // Whether each row follows the last.
};

// Rows of one tensor that the next tile will need.
struct Upcoming {
  const void* const* at = nullptr;
  int64_t bytes = 0;

  HWY_INLINE void fetch(int row) const {
    for (int64_t offset = 0; offset < bytes; offset += kCacheLine) prefetch(at[row], offset);
  }
};

// A loop over rows takes one of these, and fetches one of its rows with each of its own. Memory is
// then read during the arithmetic, where a burst would stall.
class Prefetches {
 public:
  explicit Prefetches(std::span<const Upcoming> all = {}) : left_(all) {}

  bool are_done() const { return left_.empty(); }
  Upcoming take() { return are_done() ? Upcoming{} : std::exchange(left_, left_.subspan(1))[0]; }

 private:
  std::span<const Upcoming> left_;
};

// Calls use(size) with a constant for the sizes that models favour, so that loops over it unroll.
template <class N, int kVectors = 1, class Use>
HWY_INLINE void with_known_size(int64_t size, Use use) {
  constexpr int64_t kSize = kVectors * VectorOf<N>::kLanes;
  if constexpr (sizeof(N) == 4 && HWY_TARGET != HWY_SSE2 && kSize <= 128) {
    if (size == kSize) return use(std::integral_constant<int64_t, kSize>());
    with_known_size<N, 2 * kVectors>(size, use);
  } else {
    use(size);
  }
}

ORT_EXT_END_ISA
