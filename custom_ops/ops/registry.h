#pragma once

#include <vector>

#include "core/schema.h"

namespace ort_ext {

// Every operator of the domain.
const std::vector<Schema>& schemas();

}  // namespace ort_ext
