#pragma once

#include "core/schema.h"
#include "ort/api.h"

namespace ort_ext::ort {

// Reads and checks a node's attributes.
Attributes read_attributes(const Schema& schema, const OrtKernelInfo* node);

}  // namespace ort_ext::ort
