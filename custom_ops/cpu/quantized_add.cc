#include "ops/quantized_add.h"

#include "cpu/elementwise.h"
#include "cpu/kernels.h"

ORT_EXT_BEGIN_ISA
namespace {

// The compiler vectorizes the formula over each piece, which is then written as whole vectors.
void requantize_loop(const void* state, const Span& span) {
  using V = VectorOf<int32_t>;
  const Requantizer requantize = *static_cast<const Requantizer*>(state);
  const auto [inputs, out, size, streams] = span;
  const auto *x = static_cast<const uint8_t*>(inputs[0]),
             *y = static_cast<const uint8_t*>(inputs[1]);
  for (int64_t at = 0; at < size; at += kLoopStep) {
    alignas(kCacheLine) int32_t z[kLoopStep];
    for (int i = 0; i < kLoopStep; ++i) z[i] = requantize(x[at + i], y[at + i]);
    for (int i = 0; i < kLoopStep; i += V::kLanes) {
      write(load<V>(z + i).raw, V::Tag(), static_cast<int32_t*>(out) + at + i, streams);
    }
  }
}

}  // namespace

void quantized_add(Context& context) {
  const QuantizedAddPlan plan = plan_quantized_add(context);
  run_elementwise(context, plan.elements, requantize_loop, &plan.requantizer, DType::kInt32);
  *static_cast<float*>(context.output(1, {})) = -plan.range;
  *static_cast<float*>(context.output(2, {})) = plan.range;
}

ORT_EXT_END_ISA
