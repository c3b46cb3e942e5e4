// Keeps the sums in a table from drifting, as a long chain of float additions would.
#pragma once

#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA

// Every so many messages, the total in the row of one of them is set aside, and the row starts
// afresh. The busier a row, the sooner its turn comes, so every chain is about that long.
template <class Number, class Reducer>
class Subtotals {
 public:
  // Room for all the messages, which tasks share out with from().
  Subtotals(Context& context, const SegmentPlan& plan) : stride_(RowLayout(plan).stride) {
    if (!kDrifts || plan.messages.count <= kMaxChain) return;
    rows_ = context.scratch<uint64_t>(plan.messages.count / kInterval);
    totals_ = context.scratch<Number>(plan.messages.count / kInterval * stride_);
  }

  // For a task whose messages start at this position.
  Subtotals from(int64_t position) const {
    Subtotals own = *this;
    own.first_ = own.end_ = position / kInterval;
    return own;
  }

  // Takes the slots as scatter() left them.
  void after_block(const Table<Number>& table, const IndexBlock& slots, int count) {
    if (!kDrifts || !rows_ || (messages_ += count) < kInterval) return;
    messages_ -= kInterval;
    // The place varies, so that no period in the ids can hide a row.
    const uint32_t fraction = static_cast<uint32_t>(end_) * 0x9e3779b9;
    const uint64_t slot = slots.values[uint64_t{fraction} * count >> 32];
    set_aside(table, slot < static_cast<uint64_t>(table.rows) ? slot : table.hot_row);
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

  HWY_NOINLINE void set_aside(const Table<Number>& table, uint64_t row) {
    rows_[end_] = row;
    convert(table.row(row), stride_, totals_ + end_++ * stride_);
    fill(table.row(row), stride_, 0);
  }

  int64_t stride_;
  uint64_t* rows_ = nullptr;
  Number* totals_ = nullptr;
  int64_t first_ = 0, end_ = 0;
  int messages_ = 0;  // Since the last turn.
};

ORT_EXT_END_ISA
