#pragma once

#include "core/schema.h"
#include "ort/api.h"

namespace ort_ext::ort {

// Applies the schema's shape rule while the runtime loads a model.
void infer_shapes(const Schema& schema, OrtShapeInferContext* node);

}  // namespace ort_ext::ort
