#include "ops/search_sorted.h"

#include "cuda/indexing.cuh"
#include "cuda/kernels.h"

namespace ort_ext::cuda {
namespace {

template <class T>
__global__ void find_places(SearchPlan plan, int64_t* out) {
  if (thread_index() < plan.count) out[thread_index()] = plan.place_of<T>(thread_index());
}

}  // namespace

void search_sorted(Context& context, Stream& stream) {
  const SearchPlan plan = plan_search_sorted(context);
  auto* out = static_cast<int64_t*>(context.output(0, context.input(1).shape));
  SearchTypes::visit(context.input(0).type, [&]<class T>(T) {
    stream.launch(find_places<T>, thread_for_each(plan.count), plan, out);
  });
}

}  // namespace ort_ext::cuda
