// The threads that reduce one row or segment together, always in the same order.
#pragma once

#include "cuda/indexing.cuh"
#include "cuda/stream.h"

namespace ort_ext::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr int kWarpBits = 5, kBlockBits = 8, kLargestBlockBits = 10;
inline constexpr int kLargestBlock = 1 << kLargestBlockBits;
static_assert(1 << kWarpBits == kWarp && 1 << kBlockBits == kBlock);

// A team has columns() * splits() lanes. Neighbouring lanes take neighbouring columns, so that they
// read neighbouring memory, and the splits of a column share its work. Teams no larger than a warp
// share a block, and a larger one is a block.
//
// Every thread of a block must make the same calls of merge() and any(), with work or without.
class Team {
 public:
  // At most a warp of columns; a team above kBlock lanes has at most a quarter of that.
  ORT_EXT_INLINE Team(int column_bits, int split_bits)
      : column_bits_(column_bits), lane_bits_(column_bits + split_bits) {}

  Grid grid_for(int64_t teams) const {
    return lanes() > kWarp ? Grid{teams, lanes()} : thread_for_each(teams << lane_bits_);
  }

  ORT_EXT_INLINE int lanes() const { return 1 << lane_bits_; }
  ORT_EXT_INLINE int columns() const { return 1 << column_bits_; }
  ORT_EXT_INLINE int splits() const { return lanes() >> column_bits_; }

  ORT_EXT_DEVICE int64_t index() const { return thread_index() >> lane_bits_; }
  ORT_EXT_DEVICE int column() const { return threadIdx.x & (columns() - 1); }
  ORT_EXT_DEVICE int split() const { return (threadIdx.x & (lanes() - 1)) >> column_bits_; }

  // This lane's part of [begin, end).
  ORT_EXT_DEVICE Span share(int64_t begin, int64_t end) const {
    return {begin + split(), end, splits()};
  }

  // Whether it holds for any thread that must stay in step with this one.
  ORT_EXT_DEVICE bool any(bool condition) const {
    return lanes() > kWarp ? __syncthreads_or(condition) : __any_sync(kWholeWarp, condition);
  }

  // Gives every split of a column the combination of all. `combine` must be commutative.
  template <class State, class Combine>
  ORT_EXT_DEVICE State merge(State state, State identity, Combine combine) const {
    state = merge_in_warp(state, combine);
    if (lanes() <= kWarp) return state;

    __shared__ State of_warps[kBlock];
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    if (lane < columns()) of_warps[warp * columns() + lane] = state;
    __syncthreads();
    state = identity;
#pragma unroll 1
    for (int slot = lane; slot < lanes() / kWarp * columns(); slot += kWarp) {
      state = combine(state, of_warps[slot]);
    }
    __syncthreads();  // The next call overwrites the slots.
    return merge_in_warp(state, combine);
  }

  // For a team that is known to fit a warp; it takes no shared memory.
  template <class State, class Combine>
  ORT_EXT_DEVICE State merge_in_warp(State state, Combine combine) const {
    static_assert(sizeof(State) % sizeof(uint32_t) == 0);
    struct Words {
      uint32_t words[sizeof(State) / sizeof(uint32_t)];
    };
#pragma unroll 1
    for (int distance = columns(); distance < at_most(lanes(), +kWarp); distance *= 2) {
      auto other = scalar::same_bits<Words>(state);
#pragma unroll
      for (uint32_t& word : other.words) word = __shfl_xor_sync(kWholeWarp, word, distance);
      state = combine(state, scalar::same_bits<State>(other));
    }
    return state;
  }

 private:
  int column_bits_, lane_bits_;
};

// A row's columns, cut into tiles of a team's width. Each team takes one tile of one row.
class Tiling {
 public:
  struct Place {
    int64_t row, column;
    bool exists;
  };

  Tiling(Team team, int64_t rows, int64_t columns)
      : team(team), rows_(rows), columns_(columns), tiles_(divide_up(columns, team.columns())) {}

  Grid grid() const { return team.grid_for(rows_ * tiles_.value()); }

  ORT_EXT_DEVICE Place place() const { return place_of(team.index()); }

  // For teams that are blocks, and that share the first `rows` rows however few they are.
  template <class Visit>
  ORT_EXT_DEVICE void for_each_place(int64_t rows, Visit visit) const {
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < rows * tiles_.value(); index += gridDim.x)
      visit(place_of(index));
  }

  Team team;

 private:
  ORT_EXT_DEVICE Place place_of(int64_t index) const {
    const int64_t row = tiles_.quotient(index);
    const int64_t column = tiles_.remainder(index) * team.columns() + team.column();
    return {row, column, row < rows_ && column < columns_};
  }

  int64_t rows_, columns_;
  Divisor tiles_;
};

}  // namespace ort_ext::cuda
