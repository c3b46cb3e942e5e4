// Every activation and gradient, for a list of types.
#pragma once

#include "cuda/elementwise.cuh"
#include "ops/activations.h"

namespace ort_ext::cuda {

#include "math/activations.inl"

enum class Pass { kValue, kGradient };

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

// Does nothing, and returns false, unless the node's type is one of `Floats`.
template <class Floats, class Formula>
bool run_activation(Pass pass, Context& context, Stream& stream) {
  return Floats::visit(context.input(0).type, [&]<class T>(T) {
    const ElementwisePlan plan =
        pass == Pass::kValue ? plan_activation(context) : plan_activation_gradient(context);
    const auto formula = formula_from<Formula>(context.attributes());
    auto* out = static_cast<T*>(context.output(0, plan.shape));
    if (plan.size == 0) return;
    const Dense<T> first(plan.operands[0]);
    if (pass == Pass::kValue) {
      map_with_parameters(stream, out, plan, Value<Formula>{formula}, first);
    } else {
      map_with_parameters(stream, out, plan, Gradient<Formula>{formula}, first,
                          Dense<T>(plan.operands[1]));
    }
  });
}

void run_half_activation(std::string_view formula, Pass pass, Context& context, Stream& stream);

}  // namespace ort_ext::cuda
