#pragma once

#include "core/context.h"

namespace ort_ext {

std::vector<Schema> sparsemax_schemas();

// The input seen as [outer, length, inner]; a row runs along the middle axis.
struct SparsemaxPlan {
  int64_t outer, length, inner;
};

// Serves the gradient too. All zero if the input is empty.
SparsemaxPlan plan_sparsemax(const Context& context);

}  // namespace ort_ext
