#include "ops/repeat_indices.h"

#include "cpu/kernels.h"
#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA

void repeat_indices(Context& context) {
  using V = VectorOf<int64_t>;
  constexpr int kAtOnce = 16;
  require_rank(context.input(0), 1);
  const IndexArray counts = context.input(0).indices();
  const int64_t size = context.input(0).size(), total = total_of_counts(counts, size);
  auto* out = static_cast<int64_t*>(context.output(0, {total}));
  for (int64_t i = 0, at = 0; i < size; ++i) {
    const int64_t count = std::clamp<int64_t>(counts[i], 0, total - at);
    // A fixed number of stores needs no branch on the count. Later indices overwrite the excess.
    if (total <= size && count <= V::kLanes && at + V::kLanes <= total) {
      store(V(i), out + at);
    } else if (count <= kAtOnce && at + kAtOnce <= total) {
      for (int k = 0; k < kAtOnce; k += V::kLanes) store(V(i), out + at + k);
    } else {
      fill(out + at, count, i);
    }
    at += count;
  }
}

ORT_EXT_END_ISA
