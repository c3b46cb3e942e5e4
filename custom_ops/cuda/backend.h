// The CUDA back end, as plain C++ sees it.
#pragma once

#include <string>
#include <vector>

#include "core/context.h"

namespace ort_ext::cuda {

// Does not touch the driver.
const std::vector<Kernel>& kernels();

// A JSON object: the architectures built, the driver's version, the devices, whether the code fits
// the current one, and the driver's error.
std::string describe();

}  // namespace ort_ext::cuda
