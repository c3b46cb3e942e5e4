// Small loops over rows that both strategies use, and the writing of finished ones.
#pragma once

#include <cstring>

#include "cpu/memory.h"
#include "ops/segments.h"

ORT_EXT_BEGIN_ISA

// Wider rows are cut into panels of this many columns, so that a row's totals fit the stack.
inline constexpr int kPanel = 512;
inline constexpr int kBufferElements = 4096;

struct Columns {
  int64_t begin, count;

  static Columns panel(int64_t index, int64_t width) {
    return {index * kPanel, std::min<int64_t>(kPanel, width - index * kPanel)};
  }
};

template <class Reducer, class Number>
void combine_into(Number* totals, const Number* more, int64_t size) {
  for_each_vector<VectorOf<Number>>(size, [&](auto step) HWY_ATTR {
    step.store(Reducer::combine(step.load(totals), step.load(more)), totals);
  });
}

// to[i] = from[at[i]], widened, for at most kBufferElements.
template <class T, class Index>
void gather(const T* from, const Index* at, int count, Compute<T>* __restrict to) {
  if constexpr (kIsHalf<T>) {
    uint16_t picked[kBufferElements];
    gather(reinterpret_cast<const uint16_t*>(from), at, count, picked);
    convert(reinterpret_cast<const T*>(picked), count, to);
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) to[i] = from[at[i]];
  }
}

// Turns totals into output.
template <class T, class Reducer>
class Writer {
 public:
  using Number = Compute<T>;
  using V = VectorOf<T>;

  Writer(const SegmentPlan& plan, void* out)
      : how_(plan.finish),
        width_(plan.messages.width),
        base_(static_cast<const T*>(plan.base)),
        out_(static_cast<T*>(out)) {}

  // Whether totals may be built in the output itself, and whether they are then final.
  bool holds_totals() const { return !kIsHalf<T> && !base_; }
  bool totals_are_final() const {
    return holds_totals() && how_.start == Start::kNothing && !how_.needs_count();
  }

  T* at(int64_t segment, Columns columns) const { return out_ + segment * width_ + columns.begin; }

  HWY_INLINE void write_row(int64_t segment, Columns columns, const Number* totals,
                            int64_t count) const {
    const V counts(count_as<Number>(count));
    T* out = at(segment, columns);
    write(totals, base_for(out), out, columns.count, [&](auto) HWY_ATTR { return counts; });
  }

  // Consecutive elements of the output, each with its own count if one is needed.
  void write_elements(int64_t first, int64_t size, const Number* totals,
                      const Number* counts) const {
    write_counted(totals, counts, base_for(out_ + first), out_ + first, size);
  }

  // Rows of width 1, for at most kBufferElements segments.
  void write_scattered(const int32_t* segments, int size, const Number* totals,
                       const Number* counts) const {
    T values[kBufferElements];
    for (int i = 0; base_ && i < size; ++i) values[i] = base_[segments[i]];
    write_counted(totals, counts, base_ ? values : nullptr, values, size);
    T* out = out_;
    for (int i = 0; i < size; ++i) out[segments[i]] = values[i];
  }

  void write_empty(int64_t first_segment, int64_t end_segment, Columns columns) const {
    const bool whole_rows = columns.count == width_;
    const int64_t rows = end_segment - first_segment;
    const int64_t size = whole_rows ? rows * width_ : columns.count;
    const Number value = finish<Reducer, T>(how_, Reducer::template identity<Number>(), {}, {});
    for (int64_t i = 0; i < (whole_rows ? std::min<int64_t>(rows, 1) : rows); ++i) {
      T* out = at(first_segment + i, columns);
      base_ ? void(std::memmove(out, base_for(out), size * sizeof(T))) : fill(out, size, value);
    }
  }

 private:
  const T* base_for(const T* out) const { return base_ ? base_ + (out - out_) : nullptr; }

  template <class CountAt>
  HWY_INLINE void write(const Number* totals, const T* base, T* out, int64_t size,
                        CountAt count_at) const {
    const Finish how = how_;
    for_each_vector<V>(size, [&](auto step) HWY_ATTR {
      const V start = base ? step.load(base) : V(0);
      step.store(finish<Reducer, T>(how, step.load(totals), count_at(step), start), out);
    });
  }

  void write_counted(const Number* totals, const Number* counts, const T* base, T* out,
                     int64_t size) const {
    if (!how_.needs_count()) counts = totals;  // Any numbers will do.
    write(totals, base, out, size, [&](auto step) HWY_ATTR { return step.load(counts); });
  }

  Finish how_;
  int64_t width_;
  const T* base_;
  T* out_;
};

// Calls function(T{}, Reducer{}).
template <class Function>
void visit_type_and_reducer(const SegmentPlan& plan, Function function) {
  SegmentTypes::visit(plan.type, [&](auto element) {
    visit_reducer(plan.finish.reduction, [&](auto reducer) { function(element, reducer); });
  });
}

ORT_EXT_END_ISA
