// SegmentReduce, ScatterReduce and the bags.
#include "cpu/segments/reduce.h"

#include "cpu/kernels.h"
#include "cpu/segments/by_runs.h"
#include "cpu/segments/by_tables.h"
#include "cpu/segments/in_output.h"
#include "cpu/segments/product.h"
#include "cpu/segments/sorting.h"
#include "cpu/segments/strategy.h"

ORT_EXT_BEGIN_ISA

void reduce_segments(Context& context, SegmentPlan plan) {
  if (plan.bag_axes) {
    const int64_t bags = plan.segments.count, length = plan.bag_length();
    int64_t* offsets = context.scratch<int64_t>(bags);
    for (int64_t bag = 0; bag < bags; ++bag) offsets[bag] = bag * length;
    plan.segments.offsets = {offsets, DType::kInt64};
  }
  settle_counts(context, plan);
  if (plan.has_large_output()) check_indices(context, plan);
  void* out = context.output(0, plan.output_shape());
  if (plan.segments.count == 0 || plan.messages.width == 0) return check_indices(context, plan);
  if (out == plan.base) {  // The caller bound them so, but rows may be written more than once.
    const int64_t bytes = plan.segments.count * plan.messages.width * size_of(plan.type);
    plan.base = std::memcpy(context.scratch<std::byte>(bytes), out, bytes);
  }

  const bool is_product = plan.finish.reduction == Reduction::kProd;
  const auto reduce_ordered = is_product ? multiply_in_order : reduce_by_runs;
  Strategy strategy = choose_strategy(context, plan);
  if (strategy == Strategy::kRuns) {
    if (reduce_ordered(context, plan, Order(plan), out)) return;
    if (plan.segments.offsets) fail_on_bad_index(plan);
    strategy = choose_strategy(context, plan, {.runs = false});
  }
  if (strategy == Strategy::kInOutput) return reduce_in_output(context, plan, out);
  if (strategy == Strategy::kTables) return reduce_by_tables(context, plan, table_count(plan), out);
  reduce_ordered(context, plan, Order(plan, sort_messages(context, plan)), out);
}

void segment_reduce(Context& context) { reduce_segments(context, plan_segment_reduce(context)); }
void scatter_reduce(Context& context) { reduce_segments(context, plan_scatter_reduce(context)); }
void embedding_bag(Context& context) { reduce_segments(context, plan_embedding_bag(context)); }
void padded_bag(Context& context) { reduce_segments(context, plan_padded_bag(context)); }
void quantized_bag(Context& context) { reduce_segments(context, plan_quantized_bag(context)); }

ORT_EXT_END_ISA
