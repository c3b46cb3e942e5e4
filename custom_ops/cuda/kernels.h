// Each operator's entry point.
#pragma once

#include "cuda/stream.h"

namespace ort_ext::cuda {

template <void (*kEnqueue)(Context&, Stream&)>
void on_stream(Context& context) {
  Stream stream(context);
  kEnqueue(context, stream);
}

std::vector<Kernel> activation_kernels();
std::unique_ptr<NodeState> prepare_row_program(const NodeInfo& node);

void bias_add(Context& context, Stream& stream);
void dense_update(Context& context, Stream& stream);
void embedding_bag(Context& context, Stream& stream);
void farthest_points(Context& context, Stream& stream);
void group_by_window(Context& context, Stream& stream);
void in_top_k(Context& context, Stream& stream);
void neighbours(Context& context, Stream& stream);
void padded_bag(Context& context, Stream& stream);
void pairwise_dot(Context& context, Stream& stream);
void quantized_add(Context& context, Stream& stream);
void quantized_bag(Context& context, Stream& stream);
void repeat_indices(Context& context, Stream& stream);
void row_program(Context& context, Stream& stream);
void scatter_along(Context& context, Stream& stream);
void scatter_reduce(Context& context, Stream& stream);
void search_sorted(Context& context, Stream& stream);
void segment_reduce(Context& context, Stream& stream);
void segment_softmax(Context& context, Stream& stream);
void sort_segments(Context& context, Stream& stream);
void sparsemax(Context& context, Stream& stream);
void sparsemax_gradient(Context& context, Stream& stream);

}  // namespace ort_ext::cuda
