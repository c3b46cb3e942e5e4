#pragma once

#include "core/context.h"
#include "ort/api.h"

namespace ort_ext::ort {

// Presents any schema and kernel to the runtime, for one provider and one of the schema's types.
struct Adapter : OrtCustomOp {
  Adapter(const Schema& schema, const Kernel& kernel, const Backend& backend, DType type);

  const Schema& schema;
  const Kernel& kernel;
  Backend backend;
  DType type;
};

}  // namespace ort_ext::ort
