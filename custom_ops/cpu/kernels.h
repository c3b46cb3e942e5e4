// Each family's kernels for one instruction set.
#pragma once

#include "core/context.h"
#include "cpu/vector.h"

ORT_EXT_BEGIN_ISA

std::vector<Kernel> activation_kernels();
void sparsemax(Context& context);
void sparsemax_gradient(Context& context);
void segment_reduce(Context& context);
void scatter_reduce(Context& context);
void embedding_bag(Context& context);
void padded_bag(Context& context);
void quantized_bag(Context& context);
void repeat_indices(Context& context);
std::unique_ptr<NodeState> prepare_scatter_along(const NodeInfo& node);
void scatter_along(Context& context);
void search_sorted(Context& context);
void neighbours(Context& context);
void farthest_points(Context& context);
void segment_softmax(Context& context);
void sort_segments(Context& context);
std::unique_ptr<NodeState> read_forced_strategy(const NodeInfo& node);
std::unique_ptr<NodeState> prepare_sort_segments(const NodeInfo& node);
std::unique_ptr<NodeState> prepare_row_program(const NodeInfo& node);
void row_program(Context& context);
void bias_add(Context& context);
void pairwise_dot(Context& context);
void in_top_k(Context& context);
void quantized_add(Context& context);
void dense_update(Context& context);
void group_by_window(Context& context);

ORT_EXT_END_ISA
