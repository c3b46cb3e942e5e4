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

// A formula's members are its operator's float attributes, in the schema's order.
template <class Formula>
Formula formula_from(const Attributes& attributes) {
  Formula formula{};
  if constexpr (!std::is_empty_v<Formula>) {
    float members[sizeof(Formula) / sizeof(float)];
    for (size_t i = 0; i < std::size(members); ++i) {
      members[i] = std::get<float>(attributes.values.at(i));
    }
    std::memcpy(&formula, members, sizeof(Formula));
  }
  return formula;
}

}  // namespace ort_ext
