// The inner loops over runs: a run's totals stay in registers while its rows stream past.
#pragma once

#include "cpu/segments/order.h"
#include "cpu/segments/rows.h"

ORT_EXT_BEGIN_ISA

enum class Weighting { kNone, kPerMessage, kPerVector, kPerElement };

// Runs [first, first + count) of a block. Run first + i goes to totals[i], which starts at
// `columns.begin`.
template <class Number>
struct Batch {
  const Block& block;
  int first, count;
  Columns columns;
  Number* const* totals;
};

// Reduces up to kVectors vectors of columns. One vector may be partial. More are taken as two
// halves, from each end, which overlap if the columns do not fill them; so they need no masks.
template <class T, class Reducer, Weighting kWeighting, int kVectors>
void reduce_tile(const Messages& messages, const Batch<Compute<T>>& batch, Columns tile) {
  using V = VectorOf<T>;
  constexpr int kHalf = std::max(kVectors / 2, 1);
  constexpr int kHalfBytes = kHalf * V::kLanes * sizeof(T);
  constexpr int kAhead = std::clamp<int>(4096 / (kVectors * V::kLanes * sizeof(T)), 8, 32);
  const int64_t second_half = kVectors == 1 ? 0 : tile.count - kHalf * V::kLanes;
  const int64_t last_byte = tile.count * sizeof(T) - 1;

  const auto column = [=](int k) { return k % kHalf * V::kLanes + (k < kHalf ? 0 : second_half); };
  const auto read = [=](const T* row, int k) HWY_ATTR {
    return kVectors == 1 ? load_first<V>(row, tile.count) : load<V>(row + column(k));
  };
  const auto fetch = [=](const T* row) {
    for (int at = 0; at < kHalfBytes; at += kCacheLine) {
      prefetch(row, at);
      if (kVectors > 1 && 2 * kHalfBytes > kCacheLine) prefetch(row + second_half, at);
    }
    prefetch(row, last_byte);
  };

  const int64_t width = messages.width;
  const T* data = static_cast<const T*>(messages.data) + tile.begin;
  const T* weights = static_cast<const T*>(messages.weights);
  int64_t weight_of[kVectors] = {};
  if constexpr (kWeighting == Weighting::kPerVector) {
    for (int k = 0; k < kVectors; ++k) {
      weight_of[k] = (tile.begin + column(k)) / messages.columns_per_weight;
    }
  } else if constexpr (kWeighting != Weighting::kNone) {
    weights += tile.begin / messages.columns_per_weight;
  }

  const Block& block = batch.block;
  for (int run = 0; run < batch.count; ++run) {
    V totals[kVectors];
    for (V& total : totals) total = Reducer::template identity<V>();
    const int64_t end = block.start[batch.first + run + 1];
    for (int64_t i = block.start[batch.first + run]; i < end; ++i) {
      fetch(data + block.row[i + kAhead] * width);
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
          totals[k] = std::is_same_v<Reducer, Sum>
                          ? mul_add(read(row, k), weight, totals[k])
                          : Reducer::combine(totals[k], read(row, k) * weight);
        }
      }
    }
    Compute<T>* to = batch.totals[run] + (tile.begin - batch.columns.begin);
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      kVectors == 1 ? store_first(totals[k], to, tile.count) : store(totals[k], to + column(k));
    }
  }
}

// Covers the columns with the fewest tiles of at most kVectors.
template <class T, class Reducer, Weighting kWeighting, int kVectors>
void reduce_tiles(const Messages& messages, const Batch<Compute<T>>& batch, Columns columns) {
  constexpr int64_t kWidth = kVectors * VectorOf<T>::kLanes;
  while (columns.count > (kVectors == 1 ? 0 : kWidth / 2)) {
    const int64_t count = std::min(columns.count, kWidth);
    reduce_tile<T, Reducer, kWeighting, kVectors>(messages, batch, {columns.begin, count});
    columns = {columns.begin + count, columns.count - count};
  }
  if constexpr (kVectors > 1) {
    if (columns.count > 0)
      reduce_tiles<T, Reducer, kWeighting, kVectors / 2>(messages, batch, columns);
  }
}

template <class T, class Reducer>
void reduce_wide_runs(const Messages& messages, const Batch<Compute<T>>& batch) {
  // Every tile size is compiled for what models use; the rest get the two smallest.
  constexpr bool kIsFloatSum = std::is_same_v<Reducer, Sum> && !std::is_integral_v<T>;
  constexpr int kVectors = 8, kWeightedVectors = kIsFloatSum ? kVectors : 2;
  const Columns columns = batch.columns;
  const int64_t head = messages.columns_per_weight, end = columns.begin + columns.count;

  if (!messages.weighted) {
    return reduce_tiles<T, Reducer, Weighting::kNone, kVectors>(messages, batch, columns);
  }
  if (head == 1) {
    return reduce_tiles<T, Reducer, Weighting::kPerElement, kWeightedVectors>(messages, batch,
                                                                              columns);
  }
  if constexpr (kIsFloatSum) {
    if (head < messages.width && head % VectorOf<T>::kLanes == 0) {
      return reduce_tiles<T, Reducer, Weighting::kPerVector, kVectors>(messages, batch, columns);
    }
  }
  for (int64_t at = columns.begin, next; at < end; at = next) {
    next = std::min((at / head + 1) * head, end);
    reduce_tiles<T, Reducer, Weighting::kPerMessage, kWeightedVectors>(messages, batch,
                                                                       {at, next - at});
  }
}

// Rows of width 1: a vector holds several messages of a run. Run r goes to totals[r].
template <class T, class Reducer>
void reduce_scalar_runs(const Messages& messages, const Block& block, Compute<T>* totals) {
  using Number = Compute<T>;
  using V = VectorOf<T>;
  const int count = block.start[block.runs];
  const T* data = static_cast<const T*>(messages.data);

  alignas(kCacheLine) Number values[kBlock + V::kLanes];
  block.is_contiguous ? convert(data + block.row[0], count, values)
                      : gather(data, block.row, count, values);
  if (messages.weighted) {
    Number weights[kBlock];
    gather(static_cast<const T*>(messages.weights), block.first_weight, count, weights);
    combine_into<Product>(values, weights, count);
  }

  const V identity = Reducer::template identity<V>();
  store(identity, values + count);
  for (int run = 0; run < block.runs; ++run) {
    const Number* at = values + block.start[run];
    int left = block.count(run);
    V total = identity;
    for (; left > V::kLanes; left -= V::kLanes, at += V::kLanes) {
      total = Reducer::combine(total, load<V>(at));
    }
    total = Reducer::combine(total, select(V::first(left), load<V>(at), identity));
    totals[run] = across_lanes<Reducer>(total).lane0();
  }
}

ORT_EXT_END_ISA
