#include "ops/codes.h"

namespace ort_ext {
namespace {

enum class Format { kPlain, kUint4, kInt4, kFused8, kFused4 };

int64_t ending_bytes(Format format) {
  return format == Format::kFused8 ? 8 : format == Format::kFused4 ? 4 : 0;
}

bool has_nibbles(Format format) { return format != Format::kPlain && format != Format::kFused8; }

int64_t scale_stride(const Tensor& scales, int64_t rows, int64_t blocks) {
  if (scales.rank() < 2 && scales.size() == 1) return 0;
  if (scales.shape == Shape{rows, blocks} || (blocks == 1 && scales.shape == Shape{rows}))
    return blocks;
  fail(scales.name, " has shape ", scales.shape, ", but must have shape [] or ",
       Shape{rows, blocks});
}

// Nibbles are packed either row by row, or all in one vector.
int64_t nibble_stride(const Tensor& points, int64_t rows, int64_t blocks) {
  const Shape by_row = {rows, divide_up(blocks, 2)}, flat = {divide_up(rows * blocks, 2)};
  if (points.shape == by_row) return round_up(blocks, 2);
  if (points.shape == flat) return blocks;
  if (points.rank() == 0) return 0;
  fail(points.name, " has shape ", points.shape, ", but must have shape [], ", flat, " or ",
       by_row);
}

}  // namespace

int64_t decoded_width(int64_t stored, const Attributes& attributes) {
  const auto format = attributes.choice<Format>("format");
  if (format == Format::kPlain) return stored;
  const bool is_known = stored >= ending_bytes(format);
  return is_known ? (stored - ending_bytes(format)) * (has_nibbles(format) ? 2 : 1) : kUnknownSize;
}

Codes plan_codes(const Tensor& table, const Tensor& scales, const Tensor& zero_points,
                 const Attributes& attributes, int64_t& width) {
  require_rank(table, 2);
  const auto format = attributes.choice<Format>("format");
  if (format != Format::kPlain && table.type != DType::kUint8) {
    fail("table is ", table.type, ", but must be uint8 for any format but 'plain'");
  }
  if ((width = decoded_width(table.shape[1], attributes)) < 0) {
    fail("table has shape ", table.shape, ", but this format needs rows of ", ending_bytes(format),
         " bytes or more");
  }
  Codes codes = {.code = has_nibbles(format)           ? Code::kNibble
                         : table.type == DType::kUint8 ? Code::kUint8
                         : table.type == DType::kInt8  ? Code::kInt8
                                                       : Code::kFloat16,
                 .is_signed = format == Format::kInt4 || table.type == DType::kInt8,
                 .is_fused = ending_bytes(format) > 0,
                 .row_bytes = table.shape[1] * static_cast<int64_t>(size_of(table.type)),
                 .block_size = attributes.integer("block_size")};
  if (codes.block_size < 0 || (codes.code == Code::kNibble && codes.block_size % 2)) {
    fail("block_size is ", codes.block_size, ", but must be 0 or more, and even for 4-bit codes");
  }
  if (codes.is_fused || codes.code == Code::kFloat16) {
    if (scales || zero_points || codes.block_size) {
      fail("a fused or a float16 table takes no scales, zero_points or block_size");
    }
  }
  if (codes.block_size == 0 || codes.block_size > width)
    codes.block_size = std::max<int64_t>(width, 1);
  const int64_t rows = table.shape[0],
                blocks = std::max<int64_t>(divide_up(width, codes.block_size), 1);
  if (scales)
    codes.scales = scales.as<float>(), codes.scale_stride = scale_stride(scales, rows, blocks);
  if (zero_points) {
    codes.zero_points = zero_points.as<uint8_t>();
    codes.zero_point_stride =
        (codes.code == Code::kNibble ? nibble_stride : scale_stride)(zero_points, rows, blocks);
  }
  return codes;
}

}  // namespace ort_ext
