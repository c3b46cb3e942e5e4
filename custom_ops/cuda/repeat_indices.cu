#include "ops/repeat_indices.h"

#include "cuda/indexing.cuh"
#include "cuda/kernels.h"
#include "cuda/sort.h"

namespace ort_ext::cuda {
namespace {

// The last start becomes the total, and the element after it says whether a count is bad.
__global__ void copy_counts(IndexArray counts, int64_t size, int64_t* starts) {
  const int64_t i = thread_index();
  if (i >= size) return;
  const bool is_bad = counts[i] < 0 || counts[i] > kMaxMessages;
  starts[i] = is_bad ? 0 : counts[i];
  if (is_bad) starts[size + 1] = 1;
}

__global__ void find_owners(const int64_t* starts, int64_t size, int64_t total, int64_t* out) {
  const int64_t at = thread_index();
  if (at < total) out[at] = first_where(0, size, [&](int64_t i) { return starts[i + 1] > at; });
}

}  // namespace

void repeat_indices(Context& context, Stream& stream) {
  const Tensor& counts = context.input(0);
  require_rank(counts, 1);
  const int64_t size = counts.size();
  int64_t *starts = stream.zeroed_scratch<int64_t>(size + 2), found[2];
  stream.launch(copy_counts, thread_for_each(size), counts.indices(), size, starts);
  exclusive_sum(stream, starts, size + 1);
  stream.download(found, starts + size, sizeof(found));
  const auto [total, is_bad] = found;
  if (is_bad || total < 0 || total > kMaxMessages) {
    total_of_counts(stream.on_host(counts.indices(), size), size);
    fail("the counts changed during the run");
  }
  auto* out = static_cast<int64_t*>(context.output(0, {total}));
  stream.launch(find_owners, thread_for_each(total), starts, size, total, out);
}

}  // namespace ort_ext::cuda
