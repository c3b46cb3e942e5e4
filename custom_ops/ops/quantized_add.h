#pragma once

#include "core/context.h"
#include "ops/broadcast.h"

namespace ort_ext {

Schema quantized_add_schema();

// z = x_step * x + y_step * y + offset, rounded. z needs more bits than float32 has, and float64
// is slow, so each coefficient is split into a whole part, which may wrap, and a binary fraction.
struct Requantizer {
  static constexpr int kFractionBits = 20;

  struct Coefficient {
    uint32_t whole, fraction;
  };

  Coefficient x_step, y_step, offset;
  uint32_t x_flip, y_flip;  // 0x80 for int8, which turns its bytes into steps above the lowest.

  // Takes the operands' raw bytes.
  ORT_EXT_HOST_DEVICE int32_t operator()(uint8_t x_byte, uint8_t y_byte) const {
    const uint32_t x = x_byte ^ x_flip, y = y_byte ^ y_flip;
    const uint32_t fraction = x_step.fraction * x + y_step.fraction * y + offset.fraction;
    return static_cast<int32_t>(x_step.whole * x + y_step.whole * y + offset.whole +
                                (fraction >> kFractionBits));
  }
};

struct QuantizedAddPlan {
  ElementwisePlan elements;
  Requantizer requantizer;
  float range;  // min_z = -range and max_z = range.
};

QuantizedAddPlan plan_quantized_add(const Context& context);

}  // namespace ort_ext
