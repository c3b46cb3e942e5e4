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

// Sorts by group, stably, in time linear in `count`. No group exceeds `largest_group`. The sorted
// keys end up in `keys`, which may trade places with `spare`.
void sort_by_group(Context& context, Key*& keys, Key*& spare, int64_t count, int64_t largest_group);

ORT_EXT_END_ISA
