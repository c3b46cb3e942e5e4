// Keeps the sums in a table from drifting, as a long chain of float additions would.
#pragma once

#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA

// Every so many messages, the total in the row of one of them is set aside, and the row starts
// afresh. The busier a row, the sooner its turn comes, so every chain is about that long.
template <class Number, class Reducer>
class Subtotals {
 public:
  // Room for all the messages, which tasks share out.
  Subtotals(Context& context, const SegmentPlan& plan) : stride_(RowLayout(plan).stride) {
    if (!kDrifts || plan.messages.count <= kMaxChain) return;
    rows_ = context.scratch<uint64_t>(plan.messages.count / kInterval);
    totals_ = context.scratch<Number>(plan.messages.count / kInterval * stride_);
  }

  // For the task that has the messages at positions [begin, end).
  Subtotals for_task(int64_t begin, int64_t end) const {
    Subtotals own = *this;
    own.first_ = own.end_ = begin / kInterval;
    own.turns_left_ = rows_ ? (end - begin) / kInterval : 0;
    own.until_turn_ = place(own.end_);
    return own;
  }

  // Takes the slots as scatter() left them.
  void after_block(const Table<Number>& table, const IndexBlock& slots, int count) {
    for (; kDrifts && turns_left_ > 0 && until_turn_ < count; --turns_left_) {
      const uint64_t slot = slots.values[until_turn_];
      until_turn_ += kInterval - place(end_) + place(end_ + 1);
      set_aside(table, slot < static_cast<uint64_t>(table.rows) ? slot : table.hot_row);
    }
    until_turn_ -= count;
  }

  // These additions make chains too, which are cut in the same way.
  void give_back(const Table<Number>& table) {
    while (end_ > first_) {
      for (int64_t i = first_, end = std::exchange(end_, first_); i < end; ++i) {
        combine_into<Sum>(table.row(rows_[i]), totals_ + i * stride_, stride_);
        if ((i - first_ + 1) % kBlock == 0) set_aside(table, rows_[i]);
      }
    }
  }

 private:
  static constexpr bool kDrifts = kIsFloatSum<Number, Reducer>;
  static constexpr int kInterval = 4 * kBlock;

  // Of a turn in its interval. It varies, so that no period in the ids can hide a row.
  static int64_t place(int64_t turn) {
    return uint64_t{static_cast<uint32_t>(turn) * 0x9e3779b9} * kInterval >> 32;
  }

  HWY_NOINLINE void set_aside(const Table<Number>& table, uint64_t row) {
    rows_[end_] = row;
    convert(table.row(row), stride_, totals_ + end_++ * stride_);
    fill(table.row(row), stride_, 0);
  }

  int64_t stride_;
  uint64_t* rows_ = nullptr;
  Number* totals_ = nullptr;
  int64_t first_ = 0, end_ = 0;
  int64_t turns_left_ = 0, until_turn_ = 0;  // The latter in messages.
};

ORT_EXT_END_ISA
