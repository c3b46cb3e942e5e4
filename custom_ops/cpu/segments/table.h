// The strategy for unsorted ids when the output is small beside the input. The messages are cut
// into parts, each part is scattered into its own table of totals, and the tables are merged in
// order. The data is read once, in sequence, and nothing is sorted.
#pragma once

#include <optional>
#include <utility>

#include "cpu/segments/indices.h"
#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

struct TableLayout {
  // Messages to one id wait on each other. A frequent id is spread over this many spare rows.
  static constexpr int kHotRows = 16;

  int64_t parts;
  int64_t rows;    // One for each segment, one for dropped messages, then the spare ones if used.
  int64_t stride;  // The width, padded so that a row is whole vectors.
  int32_t hot_segment = -1;

  // None where sorting is the better way.
  static std::optional<TableLayout> choose(const SegmentPlan& plan);
};

// Messages of a block as consecutive rows, which may be read up to a vector past their end.
template <class Number>
struct Staged {
  alignas(kCacheLine) Number buffer[kBufferElements + HWY_MAX_BYTES];
  const Number* rows = buffer;
};

inline int messages_per_block(int64_t width) {
  return static_cast<int>(std::min<int64_t>(kBlock, kBufferElements / width));
}

// Copies source[at[i] * stride] and the `width` elements from there into consecutive rows.
template <class T, class Index>
void gather_rows(const T* source, int64_t stride, const Index* at, int count, int64_t width,
                 Compute<T>* to) {
  using V = VectorOf<T, 8>;
  if (width == 1) return gather(source, at, count, to);
  if (width <= V::kLanes) {
    for (int i = 0; i < count; ++i)
      store(load_first<V>(source + at[i] * stride, width), to + i * width);
  } else {
    for (int i = 0; i < count; ++i) convert(source + at[i] * stride, width, to + i * width);
  }
}

template <class Number, class Reducer>
class Table {
 public:
  Table(Context& context, const SegmentPlan& plan, const TableLayout& layout, bool keeps_counts)
      : context_(context),
        plan_(plan),
        layout_(layout),
        part_rows_(round_up(layout.rows, kCacheLine / sizeof(uint32_t))),
        totals_(context.scratch<Number>(layout.parts * part_rows_ * layout.stride)),
        counts_(keeps_counts ? context.scratch<uint32_t>(layout.parts * part_rows_) : nullptr) {}

  // stage(begin, count, segments, staged) supplies the messages; false means a bad index.
  template <class Stage>
  void accumulate(Stage stage) {
    const int64_t messages = plan_.messages.count, block = messages_per_block(plan_.messages.width);
    std::atomic<bool> failed = false;
    context_.parallel_for(layout_.parts, [&](int64_t part) {
      clear(part);
      alignas(kCacheLine) int32_t segments[kBlock];
      Staged<Number> staged;
      const int64_t end = messages * (part + 1) / layout_.parts;
      for (int64_t at = messages * part / layout_.parts; at < end; at += block) {
        const int count = static_cast<int>(std::min(block, end - at));
        staged.rows = staged.buffer;
        if (!read_segments(plan_.segments, at, count, segments) ||
            !stage(at, count, segments, staged)) {
          failed = true;
          return;
        }
        scatter(part, segments, count, staged.rows);
        if (at / kFoldEvery != (at + count) / kFoldEvery) fold_hot_rows(part);
      }
      fold_hot_rows(part);
    });
    if (failed) fail_on_bad_index(plan_);
  }

  // Calls merged(first, count) as soon as row() is final for those segments; count <= kBlock.
  template <class Merged>
  void merge(Merged merged) {
    const int64_t stride = layout_.stride, block = messages_per_block(stride);
    const int64_t grain = divide_up(32 << 10, stride * layout_.parts);
    context_.parallel_for_ranges(plan_.segments.count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin; first < end; first += block) {
        const int count = static_cast<int>(std::min(block, end - first));
        for (int64_t part = 1; part < layout_.parts; ++part) {
          combine_into<Reducer>(row(first), row(first, part), count * stride);
        }
        merged(first, count);
      }
    });
  }

  Number* row(int64_t segment, int64_t part = 0) const {
    return totals_ + (part * part_rows_ + segment) * layout_.stride;
  }

  void read_counts(int64_t first, int size, int64_t* __restrict to) const {
    std::fill_n(to, size, 0);
    for (int64_t part = 0; counts_ && part < layout_.parts; ++part) {
      const uint32_t* counts = counts_ + part * part_rows_ + first;
      for (int i = 0; i < size; ++i) to[i] += counts[i];
    }
  }

 private:
  static constexpr int64_t kFoldEvery = 2048;  // Messages.

  void clear(int64_t part) const {
    fill(row(0, part), layout_.rows * layout_.stride, Reducer::template identity<Number>());
    if (counts_) fill(counts_ + part * part_rows_, layout_.rows, 0);
  }

  HWY_NOINLINE void scatter(int64_t part, int32_t* segments, int count, const Number* rows) const {
    if (const int32_t hot = layout_.hot_segment; hot >= 0) {
      const auto spare = static_cast<int32_t>(plan_.segments.count + 1);
      for (int i = 0; i < count; ++i) {
        segments[i] = segments[i] == hot ? spare + (i & (TableLayout::kHotRows - 1)) : segments[i];
      }
    }
    Number* table = row(0, part);
    if (layout_.stride == 1) {
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) {
        table[segments[i]] = Reducer::combine(table[segments[i]], rows[i]);
      }
    } else if (layout_.stride == 4) {
      scatter_rows<VectorOf<Number, 4>, 4>(table, segments, count, rows);
    } else if (layout_.stride == 8) {
      scatter_rows<VectorOf<Number, 8>, 8>(table, segments, count, rows);
    } else {
      scatter_rows<VectorOf<Number>, 0>(table, segments, count, rows);
    }
    if (counts_) {
      uint32_t* counts = counts_ + part * part_rows_;
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) ++counts[segments[i]];
    }
  }

  // What is read past a row's end lands in the table's padding.
  template <class V, int kStride>
  void scatter_rows(Number* table, const int32_t* segments, int count, const Number* rows) const {
    const int64_t width = plan_.messages.width, stride = kStride ? kStride : layout_.stride;
    for (int i = 0; i < count; ++i, rows += width) {
      Number* totals = table + segments[i] * stride;
      for (int64_t at = 0; at < stride; at += V::kLanes) {
        store(Reducer::combine(load<V>(totals + at), load<V>(rows + at)), totals + at);
      }
    }
  }

  // Empties the spare rows into the hot segment's. Doing so often keeps its sum accurate.
  void fold_hot_rows(int64_t part) const {
    if (layout_.hot_segment < 0) return;
    const int64_t spare = plan_.segments.count + 1, stride = layout_.stride;
    for (int half = TableLayout::kHotRows / 2; half > 0; half /= 2) {
      combine_into<Reducer>(row(spare, part), row(spare + half, part), half * stride);
    }
    combine_into<Reducer>(row(layout_.hot_segment, part), row(spare, part), stride);
    fill(row(spare, part), TableLayout::kHotRows * stride, Reducer::template identity<Number>());
    for (int64_t i = spare; counts_ && i < layout_.rows; ++i) {
      uint32_t* counts = counts_ + part * part_rows_;
      counts[layout_.hot_segment] += std::exchange(counts[i], 0);
    }
  }

  Context& context_;
  const SegmentPlan& plan_;
  TableLayout layout_;
  int64_t part_rows_;  // Parts share no cache line.
  Number* totals_;
  uint32_t* counts_;
};

// Stages messages [begin, begin + count). False for a bad index.
template <class T>
HWY_NOINLINE bool stage_messages(const Messages& messages, int64_t begin, int count,
                                 Staged<Compute<T>>& staged) {
  using Number = Compute<T>;
  const int64_t width = messages.width;
  const T* data = static_cast<const T*>(messages.data);
  const bool can_overread = (messages.count - begin - count) * width >= VectorOf<T>::kLanes;
  if (messages.indices) {
    int64_t rows[kBlock];
    if (!read_rows(messages, begin, count, rows)) return false;
    gather_rows(data, width, rows, count, width, staged.buffer);
  } else if (!kIsHalf<T> && !messages.weighted && can_overread) {
    staged.rows = reinterpret_cast<const Number*>(data + begin * width);
    return true;
  } else {
    convert(data + begin * width, count * width, staged.buffer);
  }
  store(VectorOf<T>(0), staged.buffer + count * width);

  if (messages.weighted) {
    alignas(kCacheLine) Number weights[kBufferElements + HWY_MAX_BYTES];
    const T* first = static_cast<const T*>(messages.weights) + messages.first_weight(begin);
    if (messages.columns_per_weight == 1) {
      convert(first, count * width, weights);
    } else {
      using V = VectorOf<T>;
      for (int i = 0; i < count; ++i) {
        for (int64_t at = 0; at < width; at += V::kLanes) {
          store(broadcast<V>(first[i]), weights + i * width + at);
        }
      }
    }
    combine_into<Product>(staged.buffer, weights, count * width);
  }
  return true;
}

void reduce_by_table(Context& context, const SegmentPlan& plan, const TableLayout& layout,
                     void* out);

ORT_EXT_END_ISA
