#pragma once

#include "core/context.h"
#include "ops/broadcast.h"

namespace ort_ext {

Schema bias_add_schema();

struct BiasAddPlan {
  bool rectifies;
  ElementwisePlan elements;  // Of x, the bias and perhaps the residual. Only the bias broadcasts.
};

BiasAddPlan plan_bias_add(const Context& context);

}  // namespace ort_ext
