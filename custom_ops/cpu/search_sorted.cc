#include "ops/search_sorted.h"

#include "cpu/kernels.h"

ORT_EXT_BEGIN_ISA

void search_sorted(Context& context) {
  constexpr int64_t kValuesPerTask = 2048;
  const SearchPlan plan = plan_search_sorted(context);
  auto* out = static_cast<int64_t*>(context.output(0, context.input(1).shape));
  SearchTypes::visit(context.input(0).type, [&]<class T>(T) {
    context.parallel_for_ranges(plan.count, kValuesPerTask, [=](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) out[at] = plan.place_of<T>(at);
    });
  });
}

ORT_EXT_END_ISA
