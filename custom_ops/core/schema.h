// An operator's signature, as data. It drives registration, type checks, the Python builders and
// the operator reference.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/tensor.h"

namespace ort_ext {

inline constexpr char kDomain[] = "ai.ort_ext";
inline constexpr int kOpset = 1;

struct Input {
  std::string_view name;
  std::vector<DType> types = {};  // Empty for the operator's own type, which input 0 always has.
  bool optional = false;
  bool scalar = false;    // Shape [] or [1], and in host memory for every provider.
  bool variadic = false;  // The last input may be given any number of times.
};

struct Output {
  std::string_view name;
  DType type = DType::kUndefined;  // Undefined for the operator's own type.
  bool integers_give_float32 = false;
  bool variadic = false;  // The only output may be given any number of times, but at least once.

  DType type_for(DType own) const;
};

// A choice is held as its position among the attribute's choices.
using AttributeValue = std::variant<std::monostate, float, int64_t, std::string>;

struct Attribute {
  enum class Kind { kFloat, kInt, kChoice, kText };

  std::string_view name;
  Kind kind;
  AttributeValue default_value = {};
  bool required = false;
  std::vector<std::string_view> choices = {};
};

inline Attribute float_attribute(std::string_view name, float default_value) {
  return {name, Attribute::Kind::kFloat, default_value};
}
inline Attribute int_attribute(std::string_view name, AttributeValue default_value = {}) {
  return {name, Attribute::Kind::kInt, default_value};
}
// The first choice is the default.
inline Attribute choice_attribute(std::string_view name, std::vector<std::string_view> choices) {
  return {name, Attribute::Kind::kChoice, int64_t{0}, false, std::move(choices)};
}
inline Attribute required(Attribute attribute) {
  attribute.default_value = {};
  attribute.required = true;
  return attribute;
}

// One node's attribute values, in the schema's order, with defaults filled in.
struct Attributes {
  std::span<const Attribute> declared;
  std::vector<AttributeValue> values;

  explicit Attributes(std::span<const Attribute> declared);

  bool has(std::string_view name) const { return find(name).index() != 0; }
  float real(std::string_view name) const { return std::get<float>(find(name)); }
  int64_t integer(std::string_view name) const { return std::get<int64_t>(find(name)); }
  const std::string& text(std::string_view name) const { return std::get<std::string>(find(name)); }
  bool flag(std::string_view name) const;

  // Enum's members are in the order of the choices.
  template <class Enum>
  Enum choice(std::string_view name) const {
    return static_cast<Enum>(integer(name));
  }

 private:
  const AttributeValue& find(std::string_view name) const;
};

// What is known of an input before any run. A size below kUnknownSize stands for a named
// dimension: a shape rule may copy it and compare it, and nothing else.
inline constexpr int64_t kUnknownSize = -1;

struct StaticInput {
  bool present = false;
  std::optional<Shape> shape;    // None if even the rank is unknown.
  int64_t count = kUnknownSize;  // The value of a scalar, as a size.
};

using StaticShapes = std::vector<std::optional<Shape>>;
using ShapeRule = StaticShapes (*)(std::span<const StaticInput>, const Attributes&);

template <size_t kInput>
StaticShapes shape_of_input(std::span<const StaticInput> inputs, const Attributes&) {
  return {inputs[kInput].shape};
}

struct Schema {
  std::string name;
  std::string doc;
  std::vector<DType> types;  // What the operator's own type may be.
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Attribute> attributes = {};
  ShapeRule infer_shapes = nullptr;
  void (*check_attributes)(const Attributes&) = nullptr;  // Runs when the session is created.
  bool in_place = false;  // Output 0 may reuse the memory of input 0.

  // How many inputs a kernel and a shape rule see, for a node that names `given`.
  size_t input_count(size_t given) const {
    return inputs.back().variadic ? std::max(given, inputs.size()) : inputs.size();
  }
  const Input& input(size_t index) const { return inputs[std::min(index, inputs.size() - 1)]; }
  const Output& output(size_t index) const { return outputs[std::min(index, outputs.size() - 1)]; }
};

// The checks that the schema alone decides: types, and the shapes of scalars.
void check_inputs(const Schema& schema, std::span<const Tensor> inputs);

}  // namespace ort_ext
