// SearchSorted: where each value would stand in a sorted row.
#pragma once

#include "core/context.h"

namespace ort_ext {

Schema search_sorted_schema();

using SearchTypes = Types<float, double, int32_t, int64_t>;

struct SearchPlan {
  const void *sorted, *values;
  int64_t count, length;
  int64_t values_per_row;
  bool is_right;

  // As in torch, a NaN counts as larger than any number.
  template <class T>
  ORT_EXT_HOST_DEVICE int64_t place_of(int64_t at) const {
    const T value = static_cast<const T*>(values)[at];
    const T* row = static_cast<const T*>(sorted) +
                   (values_per_row == count ? 0 : at / values_per_row * length);
    int64_t place = 0;
    for (int64_t left = length; left > 0; left /= 2) {
      const T middle = row[place + left / 2];
      const bool is_later = value != value || (is_right ? middle <= value : middle < value);
      place += is_later * (left - left / 2);
    }
    return place;
  }
};

SearchPlan plan_search_sorted(const Context& context);

}  // namespace ort_ext
