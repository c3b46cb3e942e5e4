#pragma once

#include "core/context.h"
#include "ops/broadcast.h"

namespace ort_ext {

Schema dense_update_schema();

enum class UpdateMode { kAssign, kAdd, kSub };

// Integers wrap, so the unsigned type of each size serves the signed one too.
using DenseUpdateTypes = FloatTypes::With<uint8_t, uint16_t, uint32_t, uint64_t>;

struct DenseUpdatePlan {
  UpdateMode mode;
  ElementwisePlan elements;  // Of a type in DenseUpdateTypes; only `update` for kAssign.
};

DenseUpdatePlan plan_dense_update(const Context& context);

}  // namespace ort_ext
