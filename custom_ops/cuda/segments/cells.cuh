// The totals of a tally, which any thread may update.
#pragma once

#include "cuda/numbers.cuh"
#include "cuda/stream.h"

namespace ort_ext::cuda {

using Cell = unsigned long long;

// One array that starts as zeros: a total for each output, then what some reductions add.
struct Table {
  Cell* cells;
  int outputs, fractions, counts;  // The last two say where those start, or are 0.
  bool sums;                       // Or else a cell keeps the largest value that it is given.

  ORT_EXT_DEVICE void update(int cell, Cell value) const {
    sums ? atomicAdd(cells + cell, value) : atomicMax(cells + cell, value);
  }
};

// A block's own copy of the first cell that it meets in each slot. A busy cell is likely to be met
// first, and atomics on one address in device memory would take turns.
class Cache {
 public:
  ORT_EXT_DEVICE void clear() {
    for (int slot = threadIdx.x; slot < kSlots; slot += kBlock) {
      owners_[slot] = kFree;
      low_[slot] = high_[slot] = 0;
    }
    __syncthreads();
  }

  ORT_EXT_DEVICE void update(const Table& table, int cell, Cell value) {
    const int slot = cell & (kSlots - 1), owner = atomicCAS(owners_ + slot, kFree, cell);
    if (owner != kFree && owner != cell) return table.update(cell, value);
    // Shared memory has only 32-bit atomics.
    const auto low = static_cast<unsigned>(value), high = static_cast<unsigned>(value >> 32);
    if (table.sums) {
      const bool carries = atomicAdd(low_ + slot, low) > ~low;
      atomicAdd(high_ + slot, high + carries);
    } else {
      atomicMax(low_ + slot, low);
    }
  }

  ORT_EXT_DEVICE void flush(const Table& table) const {
    __syncthreads();
    for (int slot = threadIdx.x; slot < kSlots; slot += kBlock) {
      if (owners_[slot] != kFree) table.update(owners_[slot], Cell{high_[slot]} << 32 | low_[slot]);
    }
  }

 private:
  static constexpr int kSlots = 2048, kFree = -1;

  int owners_[kSlots];
  unsigned low_[kSlots], high_[kSlots];
};

}  // namespace ort_ext::cuda
