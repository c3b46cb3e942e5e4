// Whether a node's ids are good. Its kernels decide, and the host hears of it only if it may wait.
#pragma once

#include "cuda/stream.h"

namespace ort_ext::cuda {

// What kernels tell each other and the host. It starts as zeros.
struct IdSummary {
  unsigned bad, unsorted;
  unsigned bad_lookup;               // For a kernel that finds it while other blocks run.
  unsigned segments;                 // The largest segment + 1.
  unsigned long long long_segments;  // Their count in the upper half, their chunks' in the lower.

  ORT_EXT_HOST_DEVICE bool has_failed() const { return bad || bad_lookup; }
};

// For a node that does not wait: if an id was bad, this sets every bit of the output, which makes
// each float a NaN, and prints a line.
void spoil_if_bad(Stream& stream, const IdSummary* summary, void* out, int64_t bytes);

}  // namespace ort_ext::cuda
