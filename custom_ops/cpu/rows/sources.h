// Where a row program's tiles lie in its tensors.
#pragma once

#include "cpu/rows/tile.h"
#include "cpu/sort.h"
#include "cpu/tuning.h"
#include "ops/row_program.h"

ORT_EXT_BEGIN_ISA

// A tensor that has a row for each of the program's: at the same position, or by an id.
struct RowSource {
  const void* data;
  int64_t rows, row_bytes;
  IdColumn ids = {};
  bool is_in_order = false;    // Whether a tile's rows follow each other.
  bool is_by_segment = false;  // Whether its ids are the group's, and so rise.

  // Of each row. The CPU finds the rest of a long one, and follows a slow stream by itself.
  int64_t bytes_to_prefetch() const {
    if (rows * row_bytes <= kNearCacheBytes || is_by_segment) return 0;
    if (is_in_order && row_bytes < Strip::kBytes) return 0;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(data) | row_bytes) % kCacheLine == 0;
    const int64_t straddled = is_aligned || is_in_order ? 0 : kCacheLine - 1;
    return std::min<int64_t>(row_bytes + straddled, 2 << 10);
  }

  // Finds the rows at `count` places from `first`. With keys, those give their positions. False if
  // an id is bad.
  bool locate(const Key* keys, int64_t first, int count, const void** __restrict to) const {
    const auto [base, limit, size] = std::tuple(data, rows, row_bytes);
    uint64_t flaws = 0;
    const auto find = [&](auto index_at) HWY_ATTR {
      const auto each = [&](auto position_at) HWY_ATTR {
        for (int r = 0; r < count; ++r) {
          const int64_t given = index_at(position_at(r));
          const uint64_t index = static_cast<uint64_t>(given) + (given >> 63 & limit);
          flaws |= index | (limit - 1 - index);
          to[r] = offset_by(base, index * size);
        }
      };
      keys ? each([=](int r) { return keys[first + r].payload(); })
           : each([=](int r) { return first + r; });
    };
    if (ids ? ids.count == 1 : rows == 1) {
      find([only = ids ? ids[0] : 0](int64_t) { return only; });
    } else if (!ids) {
      find([](int64_t position) { return position; });
    } else if (ids.ids.type == DType::kInt64) {
      find([values = static_cast<const int64_t*>(ids.ids.data),
            stride = ids.stride](int64_t position) { return values[position * stride]; });
    } else {
      find([values = static_cast<const int32_t*>(ids.ids.data),
            stride = ids.stride](int64_t position) { return values[position * stride]; });
    }
    std::fill(to + count, to + round_up(count, kRowStep), to[count - 1]);
    return flaws >> 63 == 0;
  }
};

ORT_EXT_END_ISA
