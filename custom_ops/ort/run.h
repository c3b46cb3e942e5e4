#pragma once

#include "core/context.h"
#include "ort/api.h"

namespace ort_ext::ort {

// Checks a node's inputs against its schema and runs its kernel.
void run_kernel(const Schema& schema, const Kernel& kernel, const Attributes& attributes,
                const NodeState* state, OrtKernelContext* runtime);

}  // namespace ort_ext::ort
