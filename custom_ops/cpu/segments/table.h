// Totals in memory, which take messages in any order. No branch here depends on an id.
#pragma once

#include "cpu/segments/sink.h"

ORT_EXT_BEGIN_ISA

// Messages to one row wait on each other. So a row that
// takes much of a block is spread over this many spare rows, which follow the table's own.
inline constexpr int kSpareRows = 8;

// Where a row's messages are counted. A lane after the totals costs no load or store of its own:
// each message brings a 1 to it for a sum, and otherwise a 0, which tells the row from an empty
// one.
enum class Counts { kNone, kInLane, kApart };

struct RowLayout {
  int64_t width;
  int64_t stride;  // A power of two up to a vector, or whole vectors.
  Counts counts;
  int64_t bytes;  // With a count that is apart.

  explicit RowLayout(const SegmentPlan& plan);
};

// A view. It may be written up to a vector past its spare rows.
template <class Number>
struct Table : RowLayout {
  Number* totals;
  uint32_t* counts_apart;
  int64_t rows;
  uint64_t hot_row = 0;  // The last that was frequent.

  // `memory` is aligned, and has room for size(layout, rows).
  Table(const RowLayout& layout, int64_t rows, std::byte* memory)
      : RowLayout(layout), totals(reinterpret_cast<Number*>(memory)), rows(rows) {
    Number* end = row(rows + kSpareRows) + VectorOf<Number>::kLanes;
    counts_apart = counts == Counts::kApart ? reinterpret_cast<uint32_t*>(end) : nullptr;
  }

  Number* row(int64_t index) const { return totals + index * stride; }

  template <class Reducer>
  HWY_NOINLINE void clear(int64_t first, int64_t end) const {
    fill(row(first), (end - first) * stride, Reducer::template identity<Number>());
    if (counts_apart) fill(counts_apart + first, end - first, 0);
  }
  template <class Reducer>
  void clear() const {
    clear<Reducer>(0, rows + kSpareRows);
  }

  // Combines `count` rows of another table, or of this one, into those from `first`.
  template <class Reducer>
  void absorb(int64_t first, const Table& other, int64_t other_first, int64_t count) const {
    combine_into<Reducer>(row(first), other.row(other_first), count * stride);
    if (counts_apart)
      combine_into<Sum>(counts_apart + first, other.counts_apart + other_first, count);
  }
};

// In whole cache lines.
inline int64_t table_bytes(const RowLayout& layout, int64_t rows) {
  return round_up((rows + kSpareRows) * layout.bytes + HWY_MAX_BYTES, kCacheLine);
}

// These two are compiled once, in table.cc, for every type and reducer.

// Combines message i of a block into row slots.values[i], which may change. False for a bad id or
// index.
template <class T, class Reducer>
bool scatter(Table<Compute<T>>& table, const Messages& messages, MessageBlock& located,
             IndexBlock& slots, int count);

// Writes rows [first, end) of the table, whose row 0 is `first_segment`.
template <class T, class Reducer>
void write_table(const Sink<T, Reducer>& sink, const Table<Compute<T>>& table,
                 int64_t first_segment, int64_t first, int64_t end);

ORT_EXT_END_ISA
