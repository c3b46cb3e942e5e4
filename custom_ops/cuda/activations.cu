#include "cuda/activations.cuh"

#include "cuda/kernels.h"

namespace ort_ext::cuda {
namespace {

template <class Function>
struct OnIntegers {
  Function function;

  template <class T>
  ORT_EXT_DEVICE float operator()(T x) const {
    return function(static_cast<float>(x));
  }
};

template <class Function>
bool run_on_integers(Function function, Context& context, Stream& stream) {
  return IntegerTypes::visit(context.input(0).type, [&]<class T>(T) {
    const ElementwisePlan plan = plan_activation(context);
    auto* out = static_cast<float*>(context.output(0, plan.shape));
    map_elements(stream, out, plan.size, OnIntegers<Function>{function},
                 Dense<T>(plan.operands[0]));
  });
}

template <class Formula, Pass kPass>
void activation(Context& context, Stream& stream) {
  if (run_activation<Types<float, double>, Formula>(kPass, context, stream)) return;
  if constexpr (std::is_same_v<Formula, RationalTanh>) {
    if (run_on_integers(Value<Formula>{}, context, stream)) return;
  }
  run_half_activation(Formula::kName, kPass, context, stream);
}

}  // namespace

std::vector<Kernel> activation_kernels() {
  std::vector<Kernel> kernels;
  for_each_activation([&]<class Formula>(Formula) {
    kernels.push_back({Formula::kName, on_stream<activation<Formula, Pass::kValue>>});
    kernels.push_back(
        {concat(Formula::kName, "Grad"), on_stream<activation<Formula, Pass::kGradient>>});
  });
  return kernels;
}

}  // namespace ort_ext::cuda
