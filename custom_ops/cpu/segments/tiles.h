// The inner loops over runs: a run's totals stay in registers while its rows stream past.
#pragma once

#include "cpu/segments/order.h"
#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

// Runs [first, first + count) of a block. Run first + i goes to totals + i * stride, which stands
// for `columns.begin`; or, where finishing takes no more than a division or the base, straight to
// its row of `out`.
template <class T>
struct Batch {
  const Block& block;
  int first, count;
  Columns columns;
  Compute<T>* totals;
  int64_t stride = 0;
  T* out = nullptr;
  bool averages = false;
  const T* base = nullptr;  // If set, its row is combined with a run's totals.
};

// Reduces up to kVectors vectors of columns. One vector may be partial. More are taken as two
// halves, from each end, which overlap if the columns do not fill them; so they need no masks.
// With kExact, the vectors are the whole row. False at a row past the limit.
//
// The end of each run is mispredicted, and the loop must then get going again at once. So only what
// a message needs is held in locals: more would spill.
template <class T, class Reducer, Weighting kWeighting, int kVectors, bool kExact = false>
HWY_NOINLINE bool reduce_tile(const Messages& messages, const Batch<T>& batch, Columns tile) {
  using V = VectorOf<T>;
  constexpr int kVectorBytes = V::kLanes * sizeof(T), kFirstHalf = (kVectors + 1) / 2;
  constexpr int kBaseLead = 4;
  if constexpr (kExact) tile = {0, kVectors * V::kLanes};
  const Block& block = batch.block;
  const int64_t overlap = kVectors * V::kLanes - tile.count;
  const int64_t row_bytes = (kExact ? tile.count : messages.width) * sizeof(T);
  const int64_t lead = lead_for(kVectors * kVectorBytes, messages.rows * row_bytes);
  const bool may_straddle =
      !kExact ||
      reinterpret_cast<uintptr_t>(block.data) % std::min<int64_t>(row_bytes, kCacheLine) != 0;

  const auto column = [=](auto* row, int k) {
    return offset_by(k < kFirstHalf ? row : offset_by(row, -overlap * sizeof(*row)),
                     k * V::kLanes * sizeof(*row));
  };
  const auto read = [=](const T* row, int k) HWY_ATTR {
    return kVectors == 1 && !kExact ? load_first<V>(row, tile.count) : load<V>(column(row, k));
  };
  const auto fetch = [=](const void* row) {
    const void* late = offset_by(row, -overlap * sizeof(T));
#pragma GCC unroll 16
    for (int at = 0; at < kVectors * kVectorBytes; at += kCacheLine) {
      prefetch(at < kFirstHalf * kVectorBytes ? row : late, at);
    }
    if (may_straddle) prefetch(kVectors == 1 ? row : late, kVectors * kVectorBytes - 1);
  };

  const Source<T> source(block, row_bytes, lead, kExact ? 1 : messages.weights_per_message,
                         tile.begin);
  const bool has_own_weights =
      kWeighting == Weighting::kPerMessage || kWeighting == Weighting::kPerElement;
  const int64_t first_weight = has_own_weights ? tile.begin / messages.columns_per_weight : 0;
  int64_t weight_of[kVectors] = {};
  if constexpr (kWeighting == Weighting::kPerHead) {
    for (int k = 0; k < kVectors; ++k) {
      const int64_t at = tile.begin + k * V::kLanes - (k < kFirstHalf ? 0 : overlap);
      weight_of[k] = at / messages.columns_per_weight;
    }
  }

  int64_t i = block.start[batch.first];
  for (int64_t run = batch.first; run < batch.first + batch.count; ++run) {
    V totals[kVectors];
    for (V& total : totals) total = Reducer::template identity<V>();
    const void* upcoming = offset_by(block.upcoming_ids, i * sizeof(int64_t));
    prefetch(upcoming), prefetch(upcoming, kCacheLine);
    for (const int64_t end = block.start[run + 1]; i < end; ++i) {
      if (source.is_past_limit(i)) return false;
      fetch(source.later_row(i));
      const T *row = source.row(i), *own = nullptr;
      if constexpr (kWeighting != Weighting::kNone) {
        own = source.weights(i) + first_weight;
        const T* later = source.later_weights(i) + first_weight;
        kWeighting == Weighting::kPerElement ? fetch(later) : prefetch(later);
      }
#pragma GCC unroll 16
      for (int k = 0; k < kVectors; ++k) {
        if constexpr (kWeighting == Weighting::kNone) {
          totals[k] = Reducer::combine(totals[k], read(row, k));
        } else {
          const V weight =
              kWeighting == Weighting::kPerElement ? read(own, k) : broadcast<V>(own[weight_of[k]]);
          totals[k] = combine_weighted<Reducer>(totals[k], read(row, k), weight);
        }
      }
    }

    if (batch.base) {
      const T* row = offset_by(batch.base + tile.begin, block.segment[run] * row_bytes);
      fetch(offset_by(row, kBaseLead * row_bytes));
#pragma GCC unroll 16
      for (int k = 0; k < kVectors; ++k) totals[k] = Reducer::combine(read(row, k), totals[k]);
    }
    if constexpr (std::is_same_v<Reducer, Sum> && !kIsInteger<V>) {
      if (batch.averages) {
        const V count(block.count(run));
#pragma GCC unroll 16
        for (V& total : totals) total = finish<Sum, T>({Reduction::kMean}, total, count, total);
      }
    }
    const auto write = [&](auto* to) HWY_ATTR {
#pragma GCC unroll 16
      for (int k = 0; k < kVectors; ++k) {
        kVectors == 1 && !kExact ? store_first(totals[k], to, tile.count)
                                 : store(totals[k], column(to, k));
      }
    };
    const auto finished = [&] {
      return offset_by(batch.out + tile.begin, block.segment[run] * row_bytes);
    };
    const auto unfinished = [&] {
      return batch.totals + (run - batch.first) * batch.stride + (tile.begin - batch.columns.begin);
    };
    if constexpr (kIsHalf<T>) {
      batch.out ? write(finished()) : write(unfinished());
    } else {
      write(batch.out ? finished() : unfinished());
    }
  }
  return true;
}

// Covers the columns with the fewest tiles of at most kVectors.
template <class T, class Reducer, Weighting kWeighting, int kVectors>
bool reduce_tiles(const Messages& messages, const Batch<T>& batch, Columns columns) {
  // The commonest case has a tile of every size; the others double.
  constexpr bool kEverySize =
      std::is_same_v<T, float> && kIsFavoured<T, Reducer> && kWeighting <= Weighting::kPerMessage;
  constexpr int kSmaller = kEverySize && kVectors <= 8 ? kVectors - 1 : kVectors / 2,
                kLanes = VectorOf<T>::kLanes;
  while (columns.count > kSmaller * kLanes) {
    const int64_t count = std::min<int64_t>(columns.count, kVectors * kLanes);
    if (!reduce_tile<T, Reducer, kWeighting, kVectors>(messages, batch, {columns.begin, count})) {
      return false;
    }
    columns = {columns.begin + count, columns.count - count};
  }
  if constexpr (kSmaller > 0) {
    if (columns.count > 0)
      return reduce_tiles<T, Reducer, kWeighting, kSmaller>(messages, batch, columns);
  }
  return true;
}

// Models choose widths that are powers of two. Null for any other, or one too wide for the
// registers.
template <class T, Weighting kWeighting, int kVectors = 1>
auto exact_tile(int64_t width) -> bool (*)(const Messages&, const Batch<T>&, Columns) {
  if (width == kVectors * VectorOf<T>::kLanes)
    return reduce_tile<T, Sum, kWeighting, kVectors, true>;
  if constexpr (kVectors < 8) return exact_tile<T, kWeighting, 2 * kVectors>(width);
  return nullptr;
}

template <class T, class Reducer>
bool reduce_wide_runs(const Messages& messages, const Batch<T>& batch) {
  // Every tile size is compiled for what models use; the rest get the two smallest.
  constexpr int kVectors = HWY_TARGET == HWY_SSE2 ? 4 : 8;
  constexpr int kWeightedVectors = kIsFavoured<T, Reducer> ? kVectors : 2;
  const Columns columns = batch.columns;
  const int64_t head = messages.columns_per_weight, end = columns.begin + columns.count;

  if constexpr (kIsFavoured<T, Reducer> && sizeof(T) <= 4) {
    const auto tile = messages.weighted ? exact_tile<T, Weighting::kPerMessage>(messages.width)
                                        : exact_tile<T, Weighting::kNone>(messages.width);
    if (tile && messages.weights_per_message == 1) return tile(messages, batch, columns);
  }
  if (!messages.weighted) {
    if constexpr (kIsFavoured<T, Reducer> && HWY_MAX_BYTES == 64 &&
                  sizeof(T) == 4) {  // With 32 registers.
      if (columns.count % (16 * VectorOf<T>::kLanes) == 0) {
        return reduce_tiles<T, Reducer, Weighting::kNone, 16>(messages, batch, columns);
      }
    }
    return reduce_tiles<T, Reducer, Weighting::kNone, kVectors>(messages, batch, columns);
  }
  if (head == 1) {
    return reduce_tiles<T, Reducer, Weighting::kPerElement, kWeightedVectors>(messages, batch,
                                                                              columns);
  }
  if constexpr (kIsFavoured<T, Reducer>) {
    if (head < messages.width && head % VectorOf<T>::kLanes == 0) {
      return reduce_tiles<T, Reducer, Weighting::kPerHead, kVectors>(messages, batch, columns);
    }
  }
  for (int64_t at = columns.begin, next; at < end; at = next) {
    next = std::min((at / head + 1) * head, end);
    if (!reduce_tiles<T, Reducer, Weighting::kPerMessage, kWeightedVectors>(messages, batch,
                                                                            {at, next - at})) {
      return false;
    }
  }
  return true;
}

ORT_EXT_END_ISA
