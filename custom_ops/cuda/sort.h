// The library's one sort and one scan. Each instance of CUB's is slow to compile.
#pragma once

#include "cuda/stream.h"
#include "ops/segments.h"

namespace ort_ext::cuda {

// A label of up to 31 bits to sort by, above a position that travels with it.
struct Entry {
  static constexpr int kLabelBits = 64 - kPositionBits;

  ORT_EXT_HOST_DEVICE static uint64_t make(uint64_t label, int64_t position) {
    return label << kPositionBits | static_cast<uint64_t>(position);
  }
  ORT_EXT_HOST_DEVICE static int64_t label(uint64_t entry) {
    return static_cast<int64_t>(entry >> kPositionBits);
  }
  ORT_EXT_HOST_DEVICE static int64_t position(uint64_t entry) {
    return static_cast<int64_t>(entry & (kMaxMessages - 1));
  }
};

struct Entries {
  Entries(Stream& stream, int64_t count)
      : count(count),
        current(stream.scratch<uint64_t>(count)),
        spare(stream.scratch<uint64_t>(count)) {}

  // Stable, by the labels' lowest `bits`, which must be positive. It may swap the two buffers.
  void sort(Stream& stream, int bits);

  int64_t count;
  uint64_t *current, *spare;
};

// Replaces each value with the sum of those before it.
void exclusive_sum(Stream& stream, int64_t* values, int64_t count);

}  // namespace ort_ext::cuda
