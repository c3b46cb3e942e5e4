// The CUDA back end, as plain C++ sees it.
#pragma once

#include <string>
#include <vector>

#include "core/context.h"

namespace ort_ext::cuda {

// Does not touch the driver.
const std::vector<Kernel>& kernels();

// Whether the driver and every card can run the kernels. It starts the driver.
bool can_run();

// A JSON object: the architectures built, the driver's version, the devices, whether the code fits
// them, and the driver's error.
std::string describe();

}  // namespace ort_ext::cuda
