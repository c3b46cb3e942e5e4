// Totals in memory, which take messages in any order. No branch here depends on an id.
#pragma once

#include "cpu/segments/writer.h"

ORT_EXT_BEGIN_ISA

// Messages to one row wait on each other, and a long chain of float additions drifts. So a row that
// takes much of a block is spread over this many spare rows, which follow the table's own.
inline constexpr int kSpareRows = 8;

// The width, padded so that a row is whole vectors.
inline int64_t padded_width(int64_t width, DType type) {
  const int64_t lanes = HWY_MAX_BYTES / std::max(size_of(type), sizeof(float));
  return width == 1 ? 1 : round_up(width, width <= 8 ? 4 : lanes);
}

// A view. It may be written up to a vector past its spare rows.
template <class Number>
struct Table {
  Number* totals;
  uint32_t* counts;  // Null if none are kept.
  int64_t rows, width, stride;
  int32_t hot_row = 0;  // The last that was frequent.

  Number* row(int64_t index) const { return totals + index * stride; }

  template <class Reducer>
  HWY_NOINLINE void clear(int64_t first, int64_t end) const {
    fill(row(first), (end - first) * stride, Reducer::template identity<Number>());
    if (counts) fill(counts + first, end - first, 0);
  }
  template <class Reducer>
  void clear() const {
    clear<Reducer>(0, rows + kSpareRows);
  }

  // Combines `count` rows of another table, or of this one, into those from `first`.
  template <class Reducer>
  void absorb(int64_t first, const Table& other, int64_t other_first, int64_t count) const {
    combine_into<Reducer>(row(first), other.row(other_first), count * stride);
    if (counts) combine_into<Sum>(counts + first, other.counts + other_first, count);
  }
};

// These two are compiled once, in table.cc, for every type and reducer.

// Combines message i of a block into row slots[i]. The slots are overwritten.
template <class T, class Reducer>
void scatter(Table<Compute<T>>& table, const Messages& messages, const Sources& sources,
             int32_t* slots, int count);

// Writes rows [first, end) of the table, whose row 0 is `first_segment`, and may spoil them.
template <class T, class Reducer>
void write_table(const Writer<T, Reducer>& writer, const Table<Compute<T>>& table,
                 int64_t first_segment, int64_t first, int64_t end);

// Counts are 32 bits wide.
inline bool fits_tables(const SegmentPlan& plan) {
  return plan.messages.width <= kPanel && plan.messages.count <= UINT32_MAX &&
         plan.segments.count + kSpareRows < kMaxSegments;
}

ORT_EXT_END_ISA
