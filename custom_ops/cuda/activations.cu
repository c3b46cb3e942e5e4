#include "ops/activations.h"

#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace ort_ext::cuda {
namespace {

#include "math/activations.inl"

template <class Function>
struct OnIntegers {
  Function function;

  template <class T>
  ORT_EXT_DEVICE float operator()(T x) const {
    return function(static_cast<float>(x));
  }
};

// The operands after `sources` are parameters, such as Snake's alpha, and may broadcast.
template <class T, class Function, class... Sources>
void map_with_parameters(Stream& stream, T* out, const ElementwisePlan& plan, Function function,
                         Sources... sources) {
  constexpr size_t kTaken = sizeof...(Sources), kMostOperands = 4;
  if constexpr (std::is_invocable_v<Function, Compute<typename Sources::Element>...>) {
    if (plan.operands.size() == kTaken) {
      return map_elements(stream, out, plan.size, function, sources...);
    }
  }
  if constexpr (kTaken < kMostOperands) {
    map_with_parameters(stream, out, plan, function, sources...,
                        Broadcast<T>(plan.operands.at(kTaken)));
  }
}

template <class Formula>
void activation(Context& context, Stream& stream) {
  const ElementwisePlan plan = plan_activation(context);
  const Value<Formula> function = {formula_from<Formula>(context.attributes())};
  void* out = context.output(0, plan.shape);
  if (plan.size == 0) return;
  FloatTypes::visit(plan.type, [&]<class T>(T) {
    map_with_parameters(stream, static_cast<T*>(out), plan, function, Dense<T>(plan.operands[0]));
  });
  if constexpr (std::is_same_v<Formula, RationalTanh>) {
    IntegerTypes::visit(plan.type, [&]<class T>(T) {
      map_elements(stream, static_cast<float*>(out), plan.size,
                   OnIntegers<Value<Formula>>{function}, Dense<T>(plan.operands[0]));
    });
  }
}

template <class Formula>
void activation_gradient(Context& context, Stream& stream) {
  const ElementwisePlan plan = plan_activation_gradient(context);
  const Gradient<Formula> function = {formula_from<Formula>(context.attributes())};
  void* out = context.output(0, plan.shape);
  if (plan.size == 0) return;
  FloatTypes::visit(plan.type, [&]<class T>(T) {
    map_with_parameters(stream, static_cast<T*>(out), plan, function, Dense<T>(plan.operands[0]),
                        Dense<T>(plan.operands[1]));
  });
}

}  // namespace

std::vector<Kernel> activation_kernels() {
  std::vector<Kernel> kernels;
  for_each_activation([&]<class Formula>(Formula) {
    kernels.push_back({Formula::kName, on_stream<activation<Formula>>});
    kernels.push_back({concat(Formula::kName, "Grad"), on_stream<activation_gradient<Formula>>});
  });
  return kernels;
}

}  // namespace ort_ext::cuda
