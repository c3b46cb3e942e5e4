// BiasAdd, DenseUpdate and QuantizedAdd.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "ops/bias_add.h"
#include "ops/dense_update.h"
#include "ops/quantized_add.h"

namespace ort_ext::cuda {
namespace {

#include "math/bias_add.inl"
#include "math/updates.inl"

__global__ void write_range(float* min, float* max, float range) {
  *min = -range;
  *max = range;
}

}  // namespace

void bias_add(Context& context, Stream& stream) {
  const BiasAddPlan plan = plan_bias_add(context);
  const ElementwisePlan& elements = plan.elements;
  void* out = context.output(0, elements.shape);
  if (elements.size == 0) return;
  FloatTypes::visit(elements.type, [&]<class T>(T) {
    const auto add = [&](auto... residual) {
      map_elements(stream, static_cast<T*>(out), elements.size, BiasAdd{plan.rectifies},
                   Dense<T>(elements.operands[0]), Broadcast<T>(elements.operands[1]), residual...);
    };
    context.input(2) ? add(Dense<T>(elements.operands[2])) : add();
  });
}

void dense_update(Context& context, Stream& stream) {
  const DenseUpdatePlan plan = plan_dense_update(context);
  const ElementwisePlan& elements = plan.elements;
  void* out = context.output(0, elements.shape);
  if (elements.size == 0) return;
  if (plan.mode == UpdateMode::kAssign) {
    const void* update = elements.operands[0].data;
    if (update == out) return;
    return check(cudaMemcpyAsync(out, update, elements.size * size_of(elements.type),
                                 cudaMemcpyDeviceToDevice, stream.handle()));
  }
  DenseUpdateTypes::visit(elements.type, [&]<class T>(T) {
    const Dense<T> params(elements.operands[0]), update(elements.operands[1]);
    if (plan.mode == UpdateMode::kAdd) {
      map_elements(stream, static_cast<T*>(out), elements.size, Add{}, params, update);
    } else {
      map_elements(stream, static_cast<T*>(out), elements.size, Subtract{}, params, update);
    }
  });
}

void quantized_add(Context& context, Stream& stream) {
  const QuantizedAddPlan plan = plan_quantized_add(context);
  const ElementwisePlan& elements = plan.elements;
  auto* z = static_cast<int32_t*>(context.output(0, elements.shape));
  auto* min_z = static_cast<float*>(context.output(1, {}));
  auto* max_z = static_cast<float*>(context.output(2, {}));
  stream.launch(write_range, {.blocks = 1, .threads = 1}, min_z, max_z, plan.range);
  if (elements.size == 0) return;
  const Operand &x = elements.operands[0], &y = elements.operands[1];
  if (x.is_dense() && y.is_dense()) {
    map_elements(stream, z, elements.size, plan.requantizer, Dense<uint8_t>(x), Dense<uint8_t>(y));
  } else {
    map_elements(stream, z, elements.size, plan.requantizer, Broadcast<uint8_t>(x),
                 Broadcast<uint8_t>(y));
  }
}

}  // namespace ort_ext::cuda
