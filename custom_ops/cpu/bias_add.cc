#include "ops/bias_add.h"

#include "cpu/elementwise.h"
#include "cpu/kernels.h"

ORT_EXT_BEGIN_ISA
namespace {

#include "math/bias_add.inl"

}  // namespace

void bias_add(Context& context) {
  const BiasAddPlan plan = plan_bias_add(context);
  map_elements<FloatTypes>(context, plan.elements, BiasAdd{plan.rectifies});
}

ORT_EXT_END_ISA
