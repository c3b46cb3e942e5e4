// SegmentReduce, ScatterReduce, the bags and SegmentSoftmax, planned as one computation:
// message e is a row of the data, perhaps weighted, and is reduced into one output row.
#pragma once

#include "core/context.h"
#include "math/reduction.h"
#include "ops/codes.h"

namespace ort_ext {

std::vector<Schema> segment_schemas();

using SegmentTypes = FloatTypes::With<int32_t, int64_t>;

// A segment id and a message's position fit one 64-bit sort key.
inline constexpr int kPositionBits = 33;
inline constexpr int64_t kMaxMessages = int64_t{1} << kPositionBits;
inline constexpr int64_t kMaxSegments = (int64_t{1} << 31) - 1;

int64_t checked_segment_count(std::string_view what, int64_t count);
void require_sortable(const Tensor& ids);

// The error for a segment id out of range, for a caller that has its own name for the ids.
struct BadIndex : Error {
  using Error::Error;
};

struct Messages {
  int64_t count;
  const void* data;
  int64_t rows, width;  // Of the data.

  IndexArray indices;        // If unset, message e is row e.
  int64_t padding_row = -1;  // Messages from this row are skipped and not counted.

  // Column c of message e is weighted by weights[first_weight(e) + c / columns_per_weight].
  bool weighted = false;
  const void* weights = nullptr;
  int64_t messages_per_weight = 1, weights_per_message = 1, columns_per_weight = 1;

  Codes codes = {};  // If set, the data is quantized, and all else is float32.

  ORT_EXT_HOST_DEVICE int64_t first_weight(int64_t message) const {
    return messages_per_weight == 1 ? message * weights_per_message : message / messages_per_weight;
  }

  // The row that an index names; negative if there is none.
  ORT_EXT_HOST_DEVICE int64_t row_for(int64_t index) const {
    return index < 0 ? index + rows : index < rows ? index : -1;
  }
};

enum class NegativeIds { kError, kDrop, kWrap };

struct Segments {
  int64_t count;  // kUnknownSize until the back end has found the largest id.

  // Each message's segment...
  IndexArray ids;
  NegativeIds negative_ids = NegativeIds::kError;

  // ...or each segment's first message. There are `count` offsets, or one more that ends the last
  // segment; messages from that one on are never read.
  IndexArray offsets = {};
  bool has_last_offset = false;

  // The segment that an id names: `count` if the message is dropped, negative if it is bad.
  ORT_EXT_HOST_DEVICE int64_t segment_for(int64_t id) const {
    if (id >= 0) return id < count ? id : -1;
    if (negative_ids == NegativeIds::kDrop) return count;
    return negative_ids == NegativeIds::kWrap ? id + count : -1;
  }
};

// What the optimizer has proved, so that a GPU need not wait or sort. The CPU ignores them, and no
// kernel's safety depends on them.
struct IdHints {
  bool are_checked = false;  // Another node reports a bad id or index.
  bool are_sorted = false;

  static std::vector<Attribute> after(std::vector<Attribute> attributes);
  static IdHints of(const Attributes& attributes);
};

struct SegmentPlan {
  DType type;
  Messages messages;
  Segments segments;
  Finish finish;
  const void* base = nullptr;
  Shape row_shape = {};
  // Set for bags of one length, which lie along these axes. The back end makes their offsets.
  std::optional<Shape> bag_axes = {};
  std::optional<Shape> given_shape = {};  // The output's, if that is not a row for each segment.
  IdHints hints = {};

  Shape output_shape() const;
  int64_t bag_length() const { return messages.count / std::max<int64_t>(segments.count, 1); }

  // Beside such an output a check of the indices is free, so it comes first: bad input should not
  // cost gigabytes, or end in a want of memory.
  bool has_large_output() const;

  // Settles segments.count where num_segments was left out. `largest_id` is -1 if there is no id.
  // False if it is too large; fail_on_bad_index() then says so.
  bool set_count_from(int64_t largest_id);
};

SegmentPlan plan_segment_reduce(const Context& context);
SegmentPlan plan_scatter_reduce(const Context& context);
SegmentPlan plan_embedding_bag(const Context& context);
SegmentPlan plan_padded_bag(const Context& context);
SegmentPlan plan_quantized_bag(const Context& context);
SegmentPlan plan_segment_softmax(const Context& context);

// Of the ids alone: the indices only travel with them, so any value will do.
SegmentPlan plan_sort_segments(const Context& context);

// Kernels only notice that some id, offset or index is bad. This finds the first and throws, so
// the message is the same on any back end and any number of threads. The arrays must be in host
// memory. The index of a dropped message counts.
[[noreturn]] void fail_on_bad_index(const SegmentPlan& plan);

}  // namespace ort_ext
