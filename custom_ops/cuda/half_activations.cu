// Compiled with a division that may be off by 2 ULP of float32, which the rounding to a half type
// hides. The exact one takes a third of the instructions that the memory's speed leaves an element.
#include "cuda/activations.cuh"

namespace ort_ext::cuda {

void run_half_activation(std::string_view formula, Pass pass, Context& context, Stream& stream) {
  for_each_activation([&]<class Formula>(Formula) {
    if (formula != Formula::kName) return;
    run_activation<Types<Float16, BFloat16>, Formula>(pass, context, stream);
  });
}

}  // namespace ort_ext::cuda
