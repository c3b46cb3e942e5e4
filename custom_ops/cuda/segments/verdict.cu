#include "cuda/segments/verdict.h"

#include <cstdio>

#include "cuda/indexing.cuh"

namespace ort_ext::cuda {
namespace {

__global__ void spoil(const IdSummary* summary, uint16_t* out, int64_t count) {
  if (!summary->has_failed()) return;
  if (thread_index() == 0)
    printf("ort-ext: an id is out of range, so a result on the GPU is NaN.\n");
  for (int64_t at = thread_index(); at < count; at += thread_count()) out[at] = UINT16_MAX;
}

}  // namespace

void spoil_if_bad(Stream& stream, const IdSummary* summary, void* out, int64_t bytes) {
  // Few blocks, since they nearly always have nothing to do.
  constexpr int64_t kBlocks = 16;
  stream.launch(spoil, {std::clamp<int64_t>(bytes / kBlock, 1, kBlocks)}, summary,
                static_cast<uint16_t*>(out), bytes / 2);
}

}  // namespace ort_ext::cuda
