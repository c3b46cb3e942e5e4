// A block of messages, as the inner loops read it. Its ids and indices are not checked in advance,
// since a pass of its own would wait for memory with nothing else to do. A loop compares each value
// with a limit instead and stops at one that is not below it; check() then tells why.
#pragma once

#include "cpu/memory.h"
#include "cpu/sort.h"
#include "cpu/tuning.h"
#include "ops/segments.h"

ORT_EXT_BEGIN_ISA

// Messages are handled this many at a time, which keeps their bookkeeping in the L1 cache and
// bounds a chain of float additions.
inline constexpr int kBlock = 512;

// A block is followed by this many more values, which are good only for prefetching.
inline constexpr int kAhead = 128;

// How many messages ahead a loop prefetches, if it fetches `bytes` for each from all over `spread`.
// Narrow ones go by so quickly that it takes about a hundred to cover a trip to memory; but where
// the third-level cache answers, so many would only crowd the first.
inline int64_t lead_for(int64_t bytes, int64_t spread) {
  return std::clamp<int64_t>(kScatteredBytesAhead / bytes, 2,
                             outgrows_cache_at_random(spread) ? kAhead : kAhead / 4);
}

inline int block_size(int64_t begin, int64_t end) {
  return static_cast<int>(std::min<int64_t>(kBlock, end - begin));
}

// Ids or indices as unsigned 64-bit numbers, in place if the input has them so.
class IndexBlock {
 public:
  const uint64_t* values;
  uint64_t limit;

  // Where the next block's values lie. A loop prefetches them a line at a time between its
  // messages: the CPU does not keep up with a stream amid scattered accesses, and a burst measured
  // no gain.
  const void* upcoming = buffer_;

  // Takes the first `count` of the ids in [begin, end).
  void read(const Segments& segments, int64_t begin, int64_t end, int count);

  // The indices of `count` messages or, if there are none, as count_up().
  void read(const Messages& messages, int64_t begin, int count);

  // 0, 1, 2 and so on.
  void count_up();

  // Takes value(i) for the first `count` of `known`, all of them valid.
  template <class Value>
  HWY_INLINE void generate(int64_t known, int count, Value value) {
    const int size = static_cast<int>(std::min<int64_t>(known, count + kAhead));
    for (int i = 0; i < size; ++i) buffer_[i] = value(i);
    fill(buffer_ + size, count + kAhead - size, 0);
    values = buffer_, limit = kChecked, count_ = count;
  }

  // Applies Segments::segment_for to the values, and lifts the limit. False if one is bad.
  bool check();

  // The values of a block that is checked, or was generated.
  uint64_t* edit();

 private:
  static constexpr uint64_t kChecked = UINT64_MAX;

  int count_;
  NegativeIds negatives_;
  alignas(kCacheLine) uint64_t buffer_[kBlock + kAhead];
};

// A message's key holds its segment and its position or, where nothing else is needed, its row.
inline bool keys_hold_rows(const Messages& messages) {
  return !messages.weighted && messages.rows <= kMaxMessages;
}

// Message i is row rows.values[i] of `data`, and its weights are row weight_rows.values[i] of
// `weights`.
struct MessageBlock {
  IndexBlock rows, weight_rows;
  const void *data, *weights;
  bool is_contiguous;

  // Both take the first `count` messages, of those from `begin` or of the keys.
  void find(const SegmentPlan& plan, int64_t begin, int count);
  void find(const SegmentPlan& plan, std::span<const Key> keys, int count);
};

// How every inner loop reads a block's messages. It is a local of the loop, so that what the loop
// uses of it stays in registers.
template <class T>
class Source {
 public:
  // Rows are `row_bytes` apart and are read from `column` on. The lead is in messages.
  HWY_INLINE Source(const MessageBlock& block, int64_t row_bytes, int64_t lead,
                    int64_t weights_per_message = 1, int64_t column = 0)
      : data_(static_cast<const T*>(block.data) + column),
        weights_(static_cast<const T*>(block.weights)),
        rows_(block.rows.values),
        weight_rows_(block.weight_rows.values),
        limit_(block.rows.limit),
        row_bytes_(row_bytes),
        weight_bytes_(weights_per_message * sizeof(T)),
        lead_(lead) {
    // Consecutive rows are prefetched by a fixed distance, which measured best.
    const int64_t distance = std::max(kStreamBytesAhead, 2 * row_bytes);
    ahead_ = offset_by(data_, block.is_contiguous ? distance - lead * row_bytes : 0);
  }

  HWY_INLINE bool is_past_limit(int64_t i) const { return HWY_UNLIKELY(rows_[i] >= limit_); }
  HWY_INLINE const T* row(int64_t i) const { return offset_by(data_, rows_[i] * row_bytes_); }
  HWY_INLINE const T* weights(int64_t i) const {
    return offset_by(weights_, weight_rows_[i] * weight_bytes_);
  }

  // What to prefetch beside message i.
  HWY_INLINE const void* later_row(int64_t i) const {
    return offset_by(ahead_, rows_[i + lead_] * row_bytes_);
  }
  HWY_INLINE const T* later_weights(int64_t i) const { return weights(i + lead_); }

 private:
  const T *data_, *weights_, *ahead_;
  const uint64_t *rows_, *weight_rows_;
  uint64_t limit_;
  int64_t row_bytes_, weight_bytes_, lead_;
};

// The keys of `count` messages. False for a bad id or index.
bool read_keys(const SegmentPlan& plan, int64_t begin, int count, Key* to);

ORT_EXT_END_ISA
