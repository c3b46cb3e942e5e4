#include "ops/in_top_k.h"

#include "cuda/kernels.h"
#include "cuda/rows.cuh"

namespace ort_ext::cuda {
namespace {

// What a team finds in one stretch of its row.
struct Rivals {
  int32_t greater, not_finite;
};

template <class T, int N>
__global__ void __launch_bounds__(kLargestBlock)
    in_top_k_kernel(Rows rows, InTopKPlan plan, bool* hits) {
  using Real = Compute<T>;
  constexpr int kPacketsPerStretch = N == 1 ? 16 : 4;
  const Team team = rows.team();
  const auto [row, column, exists] = rows.place();
  const auto* scores = static_cast<const T*>(plan.predictions);

  const int64_t target = exists ? plan.targets[row] : -1;
  bool hit = target >= 0 && target < plan.classes && plan.k > 0;
  const Real own = hit ? widen(scores[row * plan.classes + target]) : Real(0);

  Span unread = rows.share();
  int64_t greater = 0;
  while (team.any(hit && unread.has(0))) {
    const int64_t stop = at_most(unread[kPacketsPerStretch], unread.end);
    Rivals found = {0, 0};
    const auto compare = [&](Real score) {
      found.greater += score > own;
      found.not_finite += !(magnitude(score) < kInfinity<Real>);
    };
    if (hit) for_each_element<N>({unread.begin, stop, unread.step}, compare, scores);
    found = team.merge(found, Rivals{0, 0}, [](Rivals a, Rivals b) {
      return Rivals{a.greater + b.greater, a.not_finite + b.not_finite};
    });
    greater += found.greater;
    hit = hit && greater < plan.k && found.not_finite == 0;
    unread.begin = stop;
  }
  if (exists && team.split() == 0) hits[row] = hit;
}

}  // namespace

void in_top_k(Context& context, Stream& stream) {
  const InTopKPlan plan = plan_in_top_k(context);
  auto* hits = static_cast<bool*>(context.output(0, {plan.rows}));
  FloatTypes::visit(context.input(0).type, [&]<class T>(T) {
    const bool whole_packets = is_aligned(plan.predictions) && plan.classes % kPacketSize<T> == 0;
    visit_packet_size<T>(whole_packets, [&]<class Size>(Size) {
      const Rows rows(plan.rows, plan.classes, 1, Size::value);
      stream.launch(in_top_k_kernel<T, Size::value>, rows.grid(), rows, plan, hits);
    });
  });
}

}  // namespace ort_ext::cuda
