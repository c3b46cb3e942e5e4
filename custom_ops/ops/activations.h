// The element-wise activations and their gradients. The formulas are in math/activations.inl.
#pragma once

#include <cstring>

#include "core/context.h"
#include "ops/broadcast.h"

namespace ort_ext {

std::vector<Schema> activation_schemas();

// The operands are x and, for Snake, alpha and perhaps scale.
ElementwisePlan plan_activation(const Context& context);

// The same, after dy.
ElementwisePlan plan_activation_gradient(const Context& context);

// A formula's first members are its operator's float attributes, in the schema's order. It may
// derive more from them in prepare().
template <class Formula>
Formula formula_from(const Attributes& attributes) {
  Formula formula{};
  const size_t count = std::min(sizeof(Formula) / sizeof(float), attributes.values.size());
  for (size_t i = 0; i < count; ++i) {
    const float value = std::get<float>(attributes.values[i]);
    std::memcpy(reinterpret_cast<char*>(&formula) + i * sizeof(float), &value, sizeof(float));
  }
  if constexpr (requires { formula.prepare(); }) formula.prepare();
  return formula;
}

}  // namespace ort_ext
