// What this build of the library holds. A test build links its own definitions of these.
#pragma once

#include <string>
#include <vector>

#include "core/context.h"

namespace ort_ext::ort {

std::vector<Backend> backends();

// Members of the JSON object that OrtExtDescribe returns: instruction sets and the state of CUDA.
std::string describe_backends();

}  // namespace ort_ext::ort
