#include "ops/sparsemax.h"

#include "cuda/kernels.h"
#include "cuda/rows.cuh"

namespace ort_ext::cuda {
namespace {

#include "math/sparsemax.inl"

// One lane's scores that may still be in the support, less the row's maximum. Once they fit its
// registers, which in most rows is at once, it stops reading the row.
template <class T, int N>
class Candidates {
  using Real = Compute<T>;
  static constexpr int kKept = 32 / sizeof(Real);

 public:
  ORT_EXT_DEVICE Candidates(const T* x, Span span, Real top) : x_(x), span_(span), top_(top) {}

  // `threshold` must not fall from call to call.
  ORT_EXT_DEVICE Excess<Real> above(Real threshold) {
    CompensatedSum<Real> excess;
    Real smallest = kInfinity<Real>;
    int count = 0;
    const auto counts = [&](Real score) {
      if (!(score > threshold)) return false;
      excess += score - threshold;
      smallest = at_most(smallest, score - threshold);
      ++count;
      return true;
    };
    if (all_kept_) {
#pragma unroll
      for (Real score : kept_) counts(score);
    } else {
#pragma unroll
      for (Real& score : kept_) score = -kInfinity<Real>;
      const auto consider = [&](Real x) {
        if (counts(x - top_)) keep(x - top_);
      };
      for_each_element<N>(span_, consider, x_);
      all_kept_ = count <= kKept;
    }
    return {excess.total, static_cast<Real>(count), smallest};
  }

 private:
  // Shifts, since an array with a run-time index would leave the registers.
  ORT_EXT_DEVICE void keep(Real score) {
#pragma unroll
    for (int i = kKept - 1; i > 0; --i) kept_[i] = kept_[i - 1];
    kept_[0] = score;
  }

  const T* x_;
  Span span_;
  Real top_, kept_[kKept] = {};
  bool all_kept_ = false;
};

template <class T, int N>
__global__ void __launch_bounds__(kLargestBlock) sparsemax_kernel(Rows rows, const T* x, T* y) {
  using Real = Compute<T>;
  const Team team = rows.team();
  const Span span = rows.share();

  Real top = -kInfinity<Real>;
  for_each_element<N>(span, [&](Real score) { top = Maximum::combine(top, score); }, x);
  top = team.merge(top, -kInfinity<Real>, [](Real a, Real b) { return Maximum::combine(a, b); });
  top = usable_maximum(top);

  const Excess<Real> none = {0, 0, kInfinity<Real>};
  const auto combine = [](Excess<Real> a, Excess<Real> b) {
    return Excess<Real>{a.total + b.total, a.count + b.count, at_most(a.smallest, b.smallest)};
  };
  Candidates<T, N> candidates(x, span, top);
  Real threshold = -1;
  for (bool settled = is_nan(top); team.any(!settled);) {
    const Excess<Real> excess =
        team.merge(settled ? none : candidates.above(threshold), none, combine);
    if (!settled) settled = advance_threshold(threshold, excess);
  }

  const auto project = [&](Real score) { return at_least((score - top) - threshold, Real(0)); };
  map_each_element<N>(span, y, project, x);
}

struct Support {
  double sum, count;
};

template <class T, int N>
__global__ void __launch_bounds__(kLargestBlock)
    gradient_kernel(Rows rows, const T* dy, const T* y, T* dx) {
  using Real = Compute<T>;
  const Span span = rows.share();

  CompensatedSum<double> sum;  // A sum of float32 values could overflow although their mean cannot.
  int count = 0;
  const auto add_if_supported = [&](Real slope, Real probability) {
    if (probability > 0) {
      sum += slope;
      ++count;
    }
  };
  for_each_element<N>(span, add_if_supported, dy, y);
  const Support all = rows.team().merge(
      Support{sum.total, static_cast<double>(count)}, Support{0, 0},
      [](Support a, Support b) { return Support{a.sum + b.sum, a.count + b.count}; });
  const auto mean = static_cast<Real>(all.sum / all.count);

  const auto centre = [&](Real slope, Real probability) {
    return sparsemax_slope(slope, probability, mean);
  };
  map_each_element<N>(span, dx, centre, dy, y);
}

// Calls launch(rows, out, packet size).
template <class Launch>
void visit_rows(Context& context, Launch launch) {
  const SparsemaxPlan plan = plan_sparsemax(context);
  void* out = context.output(0, context.input(0).shape);
  if (plan.length == 0) return;
  bool aligned = is_aligned(out);
  for (const Tensor& input : context.inputs()) aligned &= is_aligned(input.data);
  FloatTypes::visit(context.input(0).type, [&]<class T>(T) {
    const bool whole_packets = aligned && plan.inner == 1 && plan.length % kPacketSize<T> == 0;
    visit_packet_size<T>(whole_packets, [&](auto size) {
      launch(Rows(plan.outer, plan.length, plan.inner, size), static_cast<T*>(out), size);
    });
  });
}

}  // namespace

void sparsemax(Context& context, Stream& stream) {
  visit_rows(context, [&]<class T, class Size>(const Rows& rows, T* y, Size) {
    stream.launch(sparsemax_kernel<T, Size::value>, rows.grid(), rows, context.input(0).as<T>(), y);
  });
}

void sparsemax_gradient(Context& context, Stream& stream) {
  visit_rows(context, [&]<class T, class Size>(const Rows& rows, T* dx, Size) {
    stream.launch(gradient_kernel<T, Size::value>, rows.grid(), rows, context.input(0).as<T>(),
                  context.input(1).as<T>(), dx);
  });
}

}  // namespace ort_ext::cuda
