// The inner loops over runs of rows that fit one vector. Such rows cost less than mispredicting
// where a run ends, so these loops hardly branch on that. Each is false at a row past the limit.
#pragma once

#include "cpu/segments/order.h"
#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

inline constexpr int kMaxFoldWidth = 4;

// Folding costs by the run, and scanning by the message.
enum class NarrowLoop { kNone, kFold, kScan };

template <class T>
NarrowLoop narrow_loop(const Messages& messages, const Block& block) {
  constexpr int kLanes = VectorOf<T>::kLanes;
  const int64_t width = messages.width, mean_run = block.length / block.runs;
  if (messages.codes) return NarrowLoop::kNone;
  if (width == 1) return NarrowLoop::kFold;
  if (width > kLanes || messages.weights_per_message > 1) return NarrowLoop::kNone;
  const bool can_scan = messages.padding_row < 0;
  if (width <= std::min(kMaxFoldWidth, kLanes / 2) && (mean_run >= 4 || !can_scan)) {
    return NarrowLoop::kFold;
  }
  const int long_run = width == kLanes && !kIsHalf<T> ? 6 : 32;  // Whole vectors suit the tiles.
  return can_scan && mean_run < long_run ? NarrowLoop::kScan : NarrowLoop::kNone;
}

// Stores the running total after every message, and moves on by a row where a run starts.
template <class T, class Reducer, class V, bool kWeighted>
bool scan_runs(const Messages& messages, const Block& block, Compute<T>* totals) {
  using Index = hwy::MakeSigned<Compute<T>>;
  const hn::RebindToSigned<typename V::Tag> indices;
  const int64_t width = messages.width, row_bytes = width * sizeof(T), length = block.length;
  const Source<T> source(block, row_bytes,
                         lead_for(V::kLanes * sizeof(T), messages.rows * row_bytes));
  const void* upcoming = block.upcoming_ids;

  alignas(kCacheLine) Index advance[kBlock];
  fill(advance, length, 0);
  for (int run = 1; run < block.runs; ++run) advance[block.start[run]] = static_cast<Index>(width);

  V total = Reducer::template identity<V>();
#pragma GCC unroll 2
  for (int64_t i = 0; i < length; ++i) {
    if (source.is_past_limit(i)) return false;
    prefetch(source.later_row(i)), prefetch(source.later_row(i), V::kLanes * sizeof(T) - 1);
    prefetch(upcoming, i * sizeof(int64_t));
    V x = load_first<V>(source.row(i), width);
    if constexpr (kWeighted) x = x * broadcast<V>(*source.weights(i));
    const auto goes_on = hn::Eq(hn::Set(indices, advance[i]), hn::Zero(indices));
    total = select({hn::RebindMask(typename V::Tag(), goes_on)}, Reducer::combine(total, x), x);
    totals += advance[i];
    store(total, totals);
  }
  return true;
}

// to[i] = from[at[i]], widened.
template <class T>
bool gather(const T* from, const IndexBlock& at, int count, Compute<T>* __restrict to) {
  if constexpr (kIsHalf<T>) {
    uint16_t picked[kBlock];
    if (!gather(reinterpret_cast<const uint16_t*>(from), at, count, picked)) return false;
    convert(reinterpret_cast<const T*>(picked), count, to);
  } else {
    const uint64_t *rows = at.values, limit = at.limit;
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      if (HWY_UNLIKELY(rows[i] >= limit)) return false;
      to[i] = from[rows[i]];
    }
  }
  return true;
}

// Lays the block's messages end to end, widened and weighted.
template <class T>
HWY_NOINLINE bool pack(const Messages& messages, const Block& block, Compute<T>* __restrict to) {
  using V = VectorOf<T, kMaxFoldWidth>;
  const int count = block.start[block.runs];
  const int64_t width = messages.width;
  const T* data = static_cast<const T*>(block.data);
  const T* weights = static_cast<const T*>(block.weights);
  const Source<T> source(block, width * sizeof(T), 0);
  const bool weighted = messages.weighted;
  if (block.is_contiguous && (width == 1 || !weighted)) {
    convert(data, count * width, to);
  } else if (width == 1) {
    if (!gather(data, block.rows, count, to)) return false;
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      if (source.is_past_limit(i)) return false;
      const V x = load_first<V>(source.row(i), width);
      store(weighted ? x * broadcast<V>(*source.weights(i)) : x, to + i * width);
    }
  }
  if (width == 1 && weighted) {
    alignas(kCacheLine) Compute<T> factors[kBlock];
    gather(weights, block.weight_rows, count, factors);
    combine_into<Product>(to, factors, count);
  }
  return true;
}

// A vector holds several packed messages of a run, and is folded onto its first at the run's end.
// A step takes kVectors, which is enough for most runs. It reads that far past the last message.
template <class Number, class Reducer, int kVectors>
HWY_NOINLINE void fold_runs(const Number* packed, int64_t width, const Block& block,
                            Number* totals) {
  using V = VectorOf<Number>;
  using Index = hwy::MakeSigned<Number>;
  using Indices = VectorOf<Index>;
  constexpr int kFolds = std::bit_width<unsigned>(V::kLanes) - 2;
  const typename V::Tag d;
  const V identity = Reducer::template identity<V>();
  const Indices lane = hn::Iota(typename Indices::Tag(), 0);
  const int64_t held = V::kLanes / width * width;
  const auto lanes_below = [&](Indices place, int64_t end) HWY_ATTR {
    return Mask<typename V::Tag>{hn::RebindMask(d, (place < Indices(end)).raw)};
  };

  // Each fold combines the later half of the messages into the earlier.
  Indices partner[kFolds + 1], place[kVectors];
  int64_t paired[kFolds + 1];
  for (int64_t fold = 0, left = held / width; fold < kFolds; ++fold, left -= left / 2) {
    paired[fold] = left / 2 * width;
    partner[fold] = at_most(lane + Indices((left - left / 2) * width), Indices(V::kLanes - 1));
  }
  for (int k = 0; k < kVectors; ++k) place[k] = lane + Indices(k * held);

  const void *upcoming_ids = block.upcoming_ids, *upcoming_rows = block.rows.upcoming;
  for (int64_t run = 0, runs = block.runs; run < runs; ++run) {
    int64_t at = block.start[run] * width, ids = block.start[run] * sizeof(int64_t);
    const int64_t end = block.start[run + 1] * width;
    V total = identity;
    do {
      prefetch(upcoming_ids, ids), prefetch(upcoming_ids, ids + kCacheLine);
      prefetch(upcoming_rows, ids), prefetch(upcoming_rows, ids + kCacheLine);
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k) {
        const Number* from = packed + at + k * held;
        prefetch(from, 4096);
        total =
            select(lanes_below(place[k], end - at), Reducer::combine(total, load<V>(from)), total);
      }
      at += kVectors * held, ids += 2 * kCacheLine;
    } while (at < end);

    if constexpr (kVectors == 1) {
      totals[run] = across_lanes<Reducer>(total).lane0();
    } else {
#pragma GCC unroll 4
      for (int fold = 0; fold < kFolds; ++fold) {
        const V other = hn::TableLookupLanes(total.raw, hn::IndicesFromVec(d, partner[fold].raw));
        total = select(lanes_below(lane, paired[fold]), Reducer::combine(total, other), total);
      }
      using Row = VectorOf<Number, kMaxFoldWidth>;
      store(Row(hn::ResizeBitCast(typename Row::Tag(), total.raw)), totals + run * width);
    }
  }
}

// Run r goes to totals[r * width], and up to a vector more is written.
template <class T, class Reducer>
bool reduce_narrow_runs(NarrowLoop loop, const Messages& messages, const Block& block,
                        Compute<T>* totals) {
  using Number = Compute<T>;
  using Wide = VectorOf<T>;
  const int64_t width = messages.width;
  if (loop == NarrowLoop::kScan) {
    const auto scan = messages.weighted ? scan_runs<T, Reducer, Wide, true>
                      : width <= 8      ? scan_runs<T, Reducer, VectorOf<T, 8>, false>
                                        : scan_runs<T, Reducer, Wide, false>;
    return scan(messages, block, totals);
  }

  constexpr int kVectors = 4, kOverrun = kVectors * Wide::kLanes;
  const int64_t size = block.start[block.runs] * width;
  const int64_t read =
      static_cast<const T*>(block.data) - static_cast<const T*>(messages.data) + size;
  alignas(kCacheLine) Number buffer[kBlock * kMaxFoldWidth + kOverrun];
  const Number* packed = static_cast<const Number*>(block.data);
  if (kIsHalf<T> || !block.is_contiguous || messages.weighted ||
      read + kOverrun > messages.rows * width) {
    if (!pack<T>(messages, block, buffer)) return false;
    fill(buffer + size, kOverrun, 0);
    packed = buffer;
  }
  width == 1 ? fold_runs<Number, Reducer, 1>(packed, 1, block, totals)
             : fold_runs<Number, Reducer, kVectors>(packed, width, block, totals);
  return true;
}

ORT_EXT_END_ISA
