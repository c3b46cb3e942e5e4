#pragma once

#include "core/context.h"

namespace ort_ext {

Schema in_top_k_schema();

struct InTopKPlan {
  const void* predictions;
  IndexArray targets;
  int64_t rows, classes, k;
};

InTopKPlan plan_in_top_k(const Context& context);

}  // namespace ort_ext
