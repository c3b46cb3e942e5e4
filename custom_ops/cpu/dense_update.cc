#include "ops/dense_update.h"

#include "cpu/elementwise.h"
#include "cpu/kernels.h"

ORT_EXT_BEGIN_ISA
namespace {

#include "math/updates.inl"

// Assigning copies bits, which for the half types also saves two conversions.
void assign(Context& context, ElementwisePlan plan) {
  using Unsigned = Types<uint8_t, uint16_t, uint32_t, uint64_t>;
  FloatTypes::visit(plan.type,
                    [&]<class T>(T) { plan.type = dtype_of<hwy::UnsignedFromSize<sizeof(T)>>(); });
  map_elements<Unsigned>(context, plan, Assign{});
}

}  // namespace

void dense_update(Context& context) {
  const auto [mode, plan] = plan_dense_update(context);
  if (mode == UpdateMode::kAssign) assign(context, plan);
  if (mode == UpdateMode::kAdd) map_elements<DenseUpdateTypes>(context, plan, Add{});
  if (mode == UpdateMode::kSub) map_elements<DenseUpdateTypes>(context, plan, Subtract{});
}

ORT_EXT_END_ISA
