// The rows of one value in one tile, and what the loops over them share.
#pragma once

#include <span>
#include <utility>

#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA

// Dense layers take rows in blocks of this many, so a tile has room for a multiple of it.
inline constexpr int kRowStep = 6, kMaxTileRows = 96;

// Rows are named one by one, so that looking them up or slicing them copies nothing. Past a tile's
// last row, up to a multiple of kRowStep, the addresses are still good to read.
template <class N>
struct Rows {
  const N** at;
  int64_t width;
  bool is_packed;  // Whether each row follows the last.
};

// One or two cache lines of each row that the next tile has in one tensor.
struct Strip {
  static constexpr int kBytes = 2 * kCacheLine;

  int first_row;  // Among the addresses of all tensors' rows.
  int offset, last_offset;
};

struct Upcoming {
  const void* const* rows = nullptr;
  std::span<const Strip> strips = {};

  HWY_INLINE void fetch(int row) const {
    for (const Strip strip : strips) {
      const void* first = rows[strip.first_row + row];
      prefetch(first, strip.offset), prefetch(first, strip.last_offset);
    }
  }
};

// Each loop over rows takes a share of the next tile, and fetches one of its rows with each of its
// own. Memory is then read during the arithmetic, where a burst would stall.
class Prefetches {
 public:
  // As many loops are expected as the last tile had.
  void restart(Upcoming all) { left_ = all, loops_left_ = std::exchange(loops_, 0); }

  bool are_wanted() const { return left_.rows != nullptr; }

  Upcoming take() {
    ++loops_;
    if (left_.strips.empty()) return {};
    const size_t share = divide_up(left_.strips.size(), std::max(loops_left_--, 1));
    return {left_.rows, std::exchange(left_.strips, left_.strips.subspan(share)).first(share)};
  }

  Upcoming rest() const { return left_; }

 private:
  Upcoming left_;
  int loops_ = 0, loops_left_ = 0;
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
