#include "core/schema.h"

#include <algorithm>

namespace ort_ext {

DType Output::type_for(DType own) const {
  if (type != DType::kUndefined) return type;
  const bool is_integer = IntegerTypes::visit(own, [](auto) {});
  return integers_give_float32 && is_integer ? DType::kFloat32 : own;
}

Attributes::Attributes(std::span<const Attribute> declared) : declared(declared) {
  for (const Attribute& attribute : declared) values.push_back(attribute.default_value);
}

bool Attributes::flag(std::string_view name) const {
  const int64_t value = integer(name);
  if (value != 0 && value != 1) fail(name, " is ", value, ", but must be 0 or 1");
  return value == 1;
}

const AttributeValue& Attributes::find(std::string_view name) const {
  return values.at(std::ranges::find(declared, name, &Attribute::name) - declared.begin());
}

void check_inputs(const Schema& schema, std::span<const Tensor> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& tensor = inputs[i];
    const Input& input = schema.input(i);
    if (!tensor) {
      if (!input.optional) fail(input.name, " is required");
      continue;
    }
    if (input.types.empty()) {
      if (tensor.type != inputs[0].type) {
        fail(input.name, " is ", tensor.type, ", but must be ", inputs[0].type, " like ",
             inputs[0].name);
      }
    } else if (std::ranges::find(input.types, tensor.type) == input.types.end()) {
      fail(input.name, " is ", tensor.type, ", but must be ", one_of(input.types));
    }
    if (input.scalar && (tensor.rank() > 1 || tensor.size() != 1)) {
      fail(input.name, " has shape ", tensor.shape, ", but must have shape [] or [1]");
    }
  }
}

}  // namespace ort_ext
