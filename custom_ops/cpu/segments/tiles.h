// The inner loops over runs: a run's totals stay in registers while its rows stream past.
#pragma once

#include "cpu/segments/order.h"
#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

// Runs [first, first + count) of a block. Run first + i goes to totals + i * stride, which stands
// for `columns.begin`; or, where finishing takes no more than a division, straight to its row of
// `out`.
template <class T>
struct Batch {
  const Block& block;
  int first, count;
  Columns columns;
  Compute<T>* totals;
  int64_t stride = 0;
  T* out = nullptr;
  bool averages = false;
};

// Reduces up to kVectors vectors of columns. One vector may be partial. More are taken as two
// halves, from each end, which overlap if the columns do not fill them; so they need no masks.
template <class T, class Reducer, Weighting kWeighting, int kVectors>
HWY_NOINLINE void reduce_tile(const Messages& messages, const Batch<T>& batch, Columns tile) {
  using V = VectorOf<T>;
  constexpr int kVectorBytes = V::kLanes * sizeof(T);
  constexpr int kAhead = std::min(8192 / (kVectors * kVectorBytes), Sources::kAhead);
  const int64_t overlap = kVectors * V::kLanes - tile.count, last_byte = tile.count * sizeof(T) - 1;

  const auto column = [=](int k) { return k * V::kLanes - (2 * k < kVectors ? 0 : overlap); };
  const auto read = [=](const T* row, int k) HWY_ATTR {
    return kVectors == 1 ? load_first<V>(row, tile.count) : load<V>(row + column(k));
  };
  const auto fetch = [=](const T* row) {
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; k += std::max(kCacheLine / kVectorBytes, 1))
      prefetch(row + column(k));
    prefetch(row, last_byte);
  };

  const int64_t width = messages.width;
  const T* data = static_cast<const T*>(messages.data) + tile.begin;
  const T* weights = static_cast<const T*>(messages.weights);
  int64_t weight_of[kVectors] = {};
  if constexpr (kWeighting == Weighting::kPerHead) {
    for (int k = 0; k < kVectors; ++k) {
      weight_of[k] = (tile.begin + column(k)) / messages.columns_per_weight;
    }
  } else if constexpr (kWeighting != Weighting::kNone) {
    weights += tile.begin / messages.columns_per_weight;
  }

  const bool is_cached = std::is_same_v<Reducer, Sum> && kWeighting == Weighting::kNone &&
                         messages.rows * width * sizeof(T) <= kSecondLevelCacheBytes;
  const Block& block = batch.block;
  const auto [upcoming, also_upcoming] = block.upcoming;
  const int last_run = batch.first + batch.count;
  T* const out = batch.out;
  const bool averages = batch.averages;
  int64_t i = block.start[batch.first];
  for (int run = batch.first; run < last_run; ++run) {
    V totals[kVectors];
    for (V& total : totals) total = Reducer::template identity<V>();
    const int64_t end = block.start[run + 1], count = end - i;
    prefetch(also_upcoming, i * sizeof(int64_t)),
        prefetch(also_upcoming, i * sizeof(int64_t) + kCacheLine);
    for (; i < end; ++i) {
      if (!is_cached) fetch(data + block.row[i + kAhead] * width);
      prefetch(upcoming, i * sizeof(int64_t));
      if constexpr (kWeighting == Weighting::kPerElement) {
        fetch(weights + block.first_weight[i + kAhead]);
      } else if constexpr (kWeighting != Weighting::kNone) {
        prefetch(weights + block.first_weight[i + kAhead]);
      }
      const T* row = data + block.row[i] * width;
#pragma GCC unroll 16
      for (int k = 0; k < kVectors; ++k) {
        if constexpr (kWeighting == Weighting::kNone) {
          totals[k] = Reducer::combine(totals[k], read(row, k));
        } else {
          const T* own = weights + block.first_weight[i];
          const V weight =
              kWeighting == Weighting::kPerElement ? read(own, k) : broadcast<V>(own[weight_of[k]]);
          totals[k] = combine_weighted<Reducer>(totals[k], read(row, k), weight);
        }
      }
    }
    const auto write = [&](auto* to) HWY_ATTR {
#pragma GCC unroll 16
      for (int k = 0; k < kVectors; ++k) {
        kVectors == 1 ? store_first(totals[k], to, tile.count) : store(totals[k], to + column(k));
      }
    };
    if constexpr (std::is_same_v<Reducer, Sum> && !kIsInteger<V>) {
      if (averages) {
#pragma GCC unroll 16
        for (V& total : totals) total = finish<Sum, T>({Reduction::kMean}, total, V(count), total);
      }
    }
    Compute<T>* unfinished =
        batch.totals + (run - batch.first) * batch.stride + (tile.begin - batch.columns.begin);
    if constexpr (kIsHalf<T>) {
      out ? write(out + block.segment[run] * width + tile.begin) : write(unfinished);
    } else {
      write(out ? out + block.segment[run] * width + tile.begin : unfinished);
    }
  }
}

// Covers the columns with the fewest tiles of at most kVectors.
template <class T, class Reducer, Weighting kWeighting, int kVectors>
void reduce_tiles(const Messages& messages, const Batch<T>& batch, Columns columns) {
  // The commonest case has a tile of every size; the others double.
  constexpr bool kEverySize = std::is_same_v<T, float> && std::is_same_v<Reducer, Sum> &&
                              kWeighting <= Weighting::kPerMessage;
  constexpr int kSmaller = kEverySize && kVectors <= 8 ? kVectors - 1 : kVectors / 2,
                kLanes = VectorOf<T>::kLanes;
  while (columns.count > kSmaller * kLanes) {
    const int64_t count = std::min<int64_t>(columns.count, kVectors * kLanes);
    reduce_tile<T, Reducer, kWeighting, kVectors>(messages, batch, {columns.begin, count});
    columns = {columns.begin + count, columns.count - count};
  }
  if constexpr (kSmaller > 0) {
    if (columns.count > 0) reduce_tiles<T, Reducer, kWeighting, kSmaller>(messages, batch, columns);
  }
}

template <class T, class Reducer>
void reduce_wide_runs(const Messages& messages, const Batch<T>& batch) {
  // Every tile size is compiled for what models use; the rest get the two smallest.
  constexpr bool kIsFloatSum = std::is_same_v<Reducer, Sum> && !std::is_integral_v<T>;
  constexpr int kVectors = std::is_same_v<Reducer, Product> ? 2 : 8;
  constexpr int kWeightedVectors = kIsFloatSum ? kVectors : 2;
  const Columns columns = batch.columns;
  const int64_t head = messages.columns_per_weight, end = columns.begin + columns.count;

  if (!messages.weighted) {
    if constexpr (kIsFloatSum && HWY_MAX_BYTES == 64 && sizeof(T) == 4) {  // With 32 registers.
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
  if constexpr (kIsFloatSum) {
    if (head < messages.width && head % VectorOf<T>::kLanes == 0) {
      return reduce_tiles<T, Reducer, Weighting::kPerHead, kVectors>(messages, batch, columns);
    }
  }
  for (int64_t at = columns.begin, next; at < end; at = next) {
    next = std::min((at / head + 1) * head, end);
    reduce_tiles<T, Reducer, Weighting::kPerMessage, kWeightedVectors>(messages, batch,
                                                                       {at, next - at});
  }
}

ORT_EXT_END_ISA
