// The strategy for unsorted ids when the output is small beside the input. The messages are cut
// into parts, each part is scattered into a table of its own, and the tables are merged in order.
// The data is read once, in sequence, and nothing is sorted.
#pragma once

#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA

// How many tables to use; 0 where they would be too large.
int64_t table_parts(const SegmentPlan& plan);

void reduce_by_tables(Context& context, const SegmentPlan& plan, int64_t parts, void* out);

// Each has a row for every segment, and one for dropped messages.
template <class Number, class Reducer>
class Tables {
 public:
  Tables(Context& context, const SegmentPlan& plan, int64_t parts, bool keeps_counts)
      : context_(context),
        plan_(plan),
        parts_(parts),
        stride_(padded_width(plan.messages.width, plan.type)),
        pitch_(round_up(plan.segments.count + 1 + kSpareRows, kCacheLine / sizeof(uint32_t))),
        totals_(context.scratch<Number>(parts * pitch_ * stride_)),
        counts_(keeps_counts ? context.scratch<uint32_t>(parts * pitch_) : nullptr) {}

  // Calls add(table, begin, count, segments) for each block; false means a bad index.
  template <class Add>
  void accumulate(int block, Add add) const {
    const int64_t messages = plan_.messages.count;
    std::atomic<bool> failed = false;
    context_.parallel_for(parts_, [&](int64_t index) {
      Table<Number> table = part(index);
      table.template clear<Reducer>();
      alignas(kCacheLine) int32_t segments[kBlock];
      const int64_t end = messages * (index + 1) / parts_;
      for (int64_t at = messages * index / parts_; at < end && !failed; at += block) {
        const int count = static_cast<int>(std::min<int64_t>(block, end - at));
        if (!read_segments(plan_.segments, at, count, segments) ||
            !add(table, at, count, segments)) {
          failed = true;
        }
      }
    });
    if (failed) fail_on_bad_index(plan_);
  }

  template <class T>
  void add_messages() const {
    const Messages& messages = plan_.messages;
    accumulate(kBlock, [&](Table<Number>& table, int64_t begin, int count, int32_t* segments) {
      Sources sources;
      if (!sources.find(plan_, begin, messages.count, count)) return false;
      scatter<T, Reducer>(table, messages, sources, segments, count);
      return true;
    });
  }

  // Calls use(first, end) as soon as those rows of merged() are final.
  template <class Use>
  void merge(Use use) const {
    const int64_t block = kBufferElements / stride_, grain = divide_up(32 << 10, stride_ * parts_);
    context_.parallel_for_ranges(plan_.segments.count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin; first < end; first += block) {
        const int64_t count = std::min(block, end - first);
        for (int64_t index = 1; index < parts_; ++index) {
          merged().template absorb<Reducer>(first, part(index), first, count);
        }
        use(first, first + count);
      }
    });
  }

  Table<Number> merged() const { return part(0); }

 private:
  Table<Number> part(int64_t index) const {
    return {totals_ + index * pitch_ * stride_, counts_ ? counts_ + index * pitch_ : nullptr,
            plan_.segments.count + 1, plan_.messages.width, stride_};
  }

  Context& context_;
  const SegmentPlan& plan_;
  int64_t parts_, stride_;
  int64_t pitch_;  // In rows. Parts share no cache line.
  Number* totals_;
  uint32_t* counts_;
};

ORT_EXT_END_ISA
