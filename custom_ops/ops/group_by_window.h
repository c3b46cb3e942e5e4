#pragma once

#include "core/context.h"

namespace ort_ext {

Schema group_by_window_schema();

struct GroupByWindowPlan {
  const int64_t* keys;
  int64_t count, window_size;
};

GroupByWindowPlan plan_group_by_window(const Context& context);

}  // namespace ort_ext
