#include "ops/activations.h"

#include "cpu/elementwise.h"
#include "cpu/kernels.h"

ORT_EXT_BEGIN_ISA
namespace {

#include "math/activations.inl"

// Converts integers a piece at a time, and applies the float32 loop.
template <class Integer, class Function>
void integer_loop(const void* function, const Span& span) {
  constexpr int64_t kPiece = 1024;
  const auto* in = static_cast<const Integer*>(span.inputs[0]);
  for (int64_t at = 0; at < span.size; at += kPiece) {
    alignas(kCacheLine) float reals[kPiece];
    const int64_t size = std::min(kPiece, span.size - at);
    for (int64_t i = 0; i < size; ++i) reals[i] = static_cast<float>(in[at + i]);
    formula_loop<float, Function, 0>(
        function, {{reals}, static_cast<float*>(span.out) + at, size, span.streams});
  }
}

template <class Formula>
void activation(Context& context) {
  const ElementwisePlan plan = plan_activation(context);
  const Value<Formula> function = {formula_from<Formula>(context.attributes())};
  if (map_elements<FloatTypes>(context, plan, function)) return;
  if constexpr (std::is_same_v<Formula, RationalTanh>) {
    IntegerTypes::visit(plan.type, [&]<class T>(T) {
      run_elementwise(context, plan, integer_loop<T, Value<Formula>>, &function, DType::kFloat32);
    });
  }
}

template <class Formula>
void activation_gradient(Context& context) {
  const Gradient<Formula> function = {formula_from<Formula>(context.attributes())};
  map_elements<FloatTypes>(context, plan_activation_gradient(context), function);
}

}  // namespace

std::vector<Kernel> activation_kernels() {
  std::vector<Kernel> kernels;
  for_each_activation([&]<class Formula>(Formula) {
    kernels.push_back({Formula::kName, activation<Formula>});
    kernels.push_back({concat(Formula::kName, "Grad"), activation_gradient<Formula>});
  });
  return kernels;
}

ORT_EXT_END_ISA
