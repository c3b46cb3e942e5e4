// The strategy for unsorted ids when the output is small beside the input. The messages are cut
// into parts, each part is scattered into a table of its own, and the tables are merged in order.
// The data is read once, in sequence, and nothing is sorted.
#pragma once

#include "cpu/segments/indices.h"
#include "cpu/segments/subtotals.h"

ORT_EXT_BEGIN_ISA

void reduce_by_tables(Context& context, const SegmentPlan& plan, int64_t parts, void* out);

// Each has a row for every segment, and one for dropped messages.
template <class Number, class Reducer>
class Tables {
 public:
  Tables(Context& context, const SegmentPlan& plan, int64_t parts)
      : context_(context),
        plan_(plan),
        layout_(plan),
        parts_(parts),
        part_bytes_(table_bytes(layout_, plan.segments.count + 1)),
        memory_(context.scratch<std::byte>(parts * part_bytes_)) {}

  // Calls add(table, begin, count, ids) for each block; false means a bad id or index.
  template <class Add>
  void accumulate(int block, Add add) const {
    const int64_t messages = plan_.messages.count;
    const Subtotals<Number, Reducer> room(context_, plan_);
    run_checked(context_, plan_, parts_, [&](int64_t index) {
      Table<Number> table = part(index);
      table.template clear<Reducer>();
      const int64_t begin = messages * index / parts_, end = messages * (index + 1) / parts_;
      auto subtotals = room.for_task(begin, end);
      for (int64_t at = begin; at < end; at += block) {
        const int count = std::min(block, block_size(at, end));
        IndexBlock ids;
        ids.read(plan_.segments, at, messages, count);
        if (!add(table, at, count, ids)) return false;
        subtotals.after_block(table, ids, count);
      }
      subtotals.give_back(table);
      return true;
    });
  }

  template <class T>
  void add_messages() const {
    accumulate(kBlock, [&](Table<Number>& table, int64_t begin, int count, IndexBlock& ids) {
      MessageBlock located;
      located.find(plan_, begin, count);
      return scatter<T, Reducer>(table, plan_.messages, located, ids, count);
    });
  }

  // Calls use(first, end) as soon as those rows of merged() are final.
  template <class Use>
  void merge(Use use) const {
    const int64_t block = kBufferElements / layout_.stride;
    const int64_t grain = divide_up(kTaskElements, layout_.stride * parts_);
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
    return {layout_, plan_.segments.count + 1, memory_ + index * part_bytes_};
  }

  Context& context_;
  const SegmentPlan& plan_;
  RowLayout layout_;
  int64_t parts_, part_bytes_;
  std::byte* memory_;
};

ORT_EXT_END_ISA
