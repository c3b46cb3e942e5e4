// Turns totals into output: applies the base and the count, and rounds to the stored type.
#pragma once

#include <cstring>

#include "cpu/segments/line_stream.h"
#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

// For output that no cache would hold. Joining rows that end within a cache line takes time, which
// only a few long ones, mostly empty, repay.
inline bool should_stream(const SegmentPlan& plan) {
  const int64_t row_bytes = plan.messages.width * size_of(plan.type), rows = plan.segments.count;
  return rows * row_bytes >= kCacheBytes &&
         (row_bytes % kCacheLine == 0 ||
          (row_bytes > 4 * kCacheLine && rows >= plan.messages.count));
}

// Each task has its own.
template <class T, class Reducer>
class Sink {
 public:
  using Number = Compute<T>;
  using V = VectorOf<T>;

  Sink(const SegmentPlan& plan, void* out)
      : how_(plan.finish),
        width_(plan.messages.width),
        base_(static_cast<const T*>(plan.base)),
        out_(static_cast<T*>(out)),
        streams_(should_stream(plan)) {
    if (streams_) fill(empty_, kPanel, empty_value());
  }

  Sink(const Sink&) = delete;
  ~Sink() {
    if (streams_) stream_.flush();
  }

  bool streams() const { return streams_; }
  T* out() const { return out_; }

  HWY_NOINLINE void write_row(int64_t segment, Columns columns, const Number* totals,
                              int64_t count) const {
    const V counts(count_as<Number>(count));
    write(totals, at(segment, columns), columns.count, [&](auto) HWY_ATTR { return counts; });
  }

  // Consecutive elements of the output, each with its own count if one is needed.
  HWY_NOINLINE void write_elements(int64_t first, int64_t size, const Number* totals,
                                   const Number* counts) const {
    if (!how_.needs_count()) counts = totals;  // Any numbers will do.
    write(totals, out_ + first, size, [&](auto step) HWY_ATTR { return step.load(counts); });
  }

  // Consecutive rows, which are finished together although a vector holds more than one.
  HWY_NOINLINE void write_narrow_rows(int64_t first_segment, int64_t rows, const Number* totals,
                                      const Number* counts) const {
    using Piece = VectorOf<T, 4>;
    const int64_t width = width_;
    if (width == 1 || !how_.needs_count()) {
      return write_elements(first_segment * width, rows * width, totals, counts);
    }
    for (int64_t first = 0, most = kBufferElements / width; first < rows; first += most) {
      const int64_t size = std::min(most, rows - first);
      Number spread[kBufferElements + Piece::kLanes];
      for (int64_t i = 0; i < size; ++i) {
        for (int64_t at = 0; at < width; at += Piece::kLanes) {
          store(Piece(counts[first + i]), spread + i * width + at);
        }
      }
      write_elements((first_segment + first) * width, size * width, totals + first * width, spread);
    }
  }

  // The rows of at most kBlock segments. Those of width 1 are finished together.
  void write_scattered(const int32_t* segments, int size, const Number* totals,
                       const Number* counts) const {
    if (width_ > 1) {
      for (int i = 0; i < size; ++i) {
        write_row(segments[i], {0, width_}, totals + i * width_, static_cast<int64_t>(counts[i]));
      }
      return;
    }
    T values[kBlock];
    for (int i = 0; base_ && i < size; ++i) values[i] = base_[segments[i]];
    finish_all(totals, base_ ? values : nullptr, values, size,
               [&](auto step) HWY_ATTR { return step.load(counts); });
    T* out = out_;
    for (int i = 0; i < size; ++i) out[segments[i]] = values[i];
  }

  HWY_NOINLINE void write_empty(int64_t first_segment, int64_t end_segment, Columns columns) const {
    const bool whole_rows = columns.count == width_;
    const int64_t rows = end_segment - first_segment;
    const int64_t size = whole_rows ? rows * width_ : columns.count;
    for (int64_t i = 0; i < (whole_rows ? std::min<int64_t>(rows, 1) : rows); ++i) {
      T* out = at(first_segment + i, columns);
      if (base_) {
        streams_ ? stream_.copy(base_for(out), size * sizeof(T), out)
                 : void(std::memcpy(out, base_for(out), size * sizeof(T)));
      } else if (!streams_) {
        fill(out, size, empty_value());
      } else {
        for_each_piece(out, size, [&](int64_t at, int64_t count) HWY_ATTR {
          stream_.copy(empty_, count * sizeof(T), out + at);
        });
      }
    }
  }

 private:
  T* at(int64_t segment, Columns columns) const { return out_ + segment * width_ + columns.begin; }

  const T* base_for(const T* out) const { return base_ ? base_ + (out - out_) : nullptr; }

  Number empty_value() const {
    return finish<Reducer, T>(how_, Reducer::template identity<Number>(), {}, {});
  }

  // Pieces of at most kPanel elements, which meet at the ends of cache lines.
  template <class Use>
  HWY_INLINE static void for_each_piece(const T* out, int64_t size, Use use) {
    for (int64_t at = 0, count; at < size; at += count) {
      const int64_t skew = reinterpret_cast<uintptr_t>(out + at) % kCacheLine / sizeof(T);
      count = std::min(size - at, kPanel - skew);
      use(at, count);
    }
  }

  template <class CountAt>
  HWY_INLINE void finish_all(const Number* totals, const T* base, T* out, int64_t size,
                             CountAt count_at) const {
    const Finish how = how_;
    for_each_vector<V>(size, [&](auto step) HWY_ATTR {
      const V start = base ? step.load(base) : V(0);
      step.store(finish<Reducer, T>(how, step.load(totals), count_at(step), start), out);
    });
  }

  template <class CountAt>
  HWY_INLINE void write(const Number* totals, T* out, int64_t size, CountAt count_at) const {
    if (how_.start == Start::kNothing && !how_.needs_count()) {
      if (!streams_) return convert(totals, size, out);
      if (!kIsHalf<T>) return stream_.copy(totals, size * sizeof(T), out);
    }
    for_each_piece(out, size, [&](int64_t at, int64_t count) HWY_ATTR {
      alignas(kCacheLine) T piece[kPanel];
      finish_all(totals + at, base_for(out + at), streams_ ? piece : out + at, count,
                 [&](auto step) HWY_ATTR { return step.at += at, count_at(step); });
      if (streams_) stream_.copy(piece, count * sizeof(T), out + at);
    });
  }

  Finish how_;
  int64_t width_;
  const T* base_;
  T* out_;
  bool streams_;
  mutable LineStream stream_;
  alignas(kCacheLine) T empty_[kPanel];
};

ORT_EXT_END_ISA
