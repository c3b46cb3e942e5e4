// The rows of a quantized table, as QuantizedBag reads them in place.
#pragma once

#include <cstring>

#include "core/context.h"

namespace ort_ext {

enum class Code { kNone, kUint8, kInt8, kNibble, kFloat16 };

// A code stands for (code * factor + offset) * scale.
struct CodeScale {
  float factor, offset, scale;
};

struct Codes {
  Code code = Code::kNone;
  bool is_signed = false;
  // Whether each row ends with its factor and offset: float16 after nibbles, and else float32.
  bool is_fused = false;
  int64_t row_bytes = 0, block_size = 0;

  // A stride is in elements, and 0 where one element serves the whole table.
  const float* scales = nullptr;
  const uint8_t* zero_points = nullptr;
  int64_t scale_stride = 0, zero_point_stride = 0;

  ORT_EXT_HOST_DEVICE explicit operator bool() const { return code != Code::kNone; }

  ORT_EXT_HOST_DEVICE int integer_at(const uint8_t* bytes, int64_t at) const {
    const int sign = !is_signed ? 0 : code == Code::kNibble ? 8 : 128;
    const int bits = code == Code::kNibble ? bytes[at / 2] >> at % 2 * 4 & 15 : bytes[at];
    return (bits ^ sign) - sign;
  }

  // For a table that is not fused.
  ORT_EXT_HOST_DEVICE CodeScale scale_at(int64_t row, int64_t block) const {
    const int64_t zero = zero_point_stride ? row * zero_point_stride + block : 0;
    return {1, zero_points ? static_cast<float>(-integer_at(zero_points, zero)) : 0,
            scales ? scales[scale_stride ? row * scale_stride + block : 0] : 1};
  }

  // The factor and the offset at the end of a fused row, which may lie at any address.
  template <class T>
  ORT_EXT_HOST_DEVICE void read_ending(const uint8_t* row, T (&pair)[2]) const {
    memcpy(pair, row + row_bytes - sizeof(pair), sizeof(pair));
  }
};

// Also gives the number of columns in a row.
Codes plan_codes(const Tensor& table, const Tensor& scales, const Tensor& zero_points,
                 const Attributes& attributes, int64_t& width);

// Is kUnknownSize if `stored` is.
int64_t decoded_width(int64_t stored, const Attributes& attributes);

}  // namespace ort_ext
