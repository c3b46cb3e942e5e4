#include "ort/attributes.h"

#include <algorithm>
#include <cmath>

namespace ort_ext::ort {
namespace {

using Kind = Attribute::Kind;

std::optional<std::string> read_string(const OrtKernelInfo* node, const char* name) {
  size_t size = 0;
  if (!succeeds(api().KernelInfoGetAttribute_string(node, name, nullptr, &size))) return {};
  std::string text(size, '\0');
  check(api().KernelInfoGetAttribute_string(node, name, text.data(), &size));
  text.pop_back();
  return text;
}

bool is_list_or_tensor(const OrtKernelInfo* node, const char* name) {
  size_t size = 0;
  if (succeeds(api().KernelInfoGetAttributeArray_float(node, name, nullptr, &size)) ||
      succeeds(api().KernelInfoGetAttributeArray_int64(node, name, nullptr, &size))) {
    return true;
  }
  OrtAllocator* allocator = nullptr;
  check(api().GetAllocatorWithDefaultOptions(&allocator));
  OrtValue* tensor = nullptr;
  if (!succeeds(api().KernelInfoGetAttribute_tensor(node, name, allocator, &tensor))) return false;
  api().ReleaseValue(tensor);
  return true;
}

std::string expectation(const Attribute& attribute) {
  if (attribute.kind == Kind::kChoice) return one_of(attribute.choices);
  if (attribute.kind == Kind::kText) return "a string";
  return attribute.kind == Kind::kFloat ? "a float" : "an integer";
}

// To the runtime's getters an attribute of another type looks like a missing one, so each is tried:
// alpha=2 must not silently mean the default.
AttributeValue read_attribute(const Attribute& attribute, const OrtKernelInfo* node) {
  const std::string name(attribute.name);
  std::string found;
  if (float real = 0; succeeds(api().KernelInfoGetAttribute_float(node, name.c_str(), &real))) {
    if (std::isnan(real)) fail(name, " is nan, but must be a number");
    if (attribute.kind == Kind::kFloat) return real;
    found = concat("the float ", real);
  } else if (int64_t whole = 0;
             succeeds(api().KernelInfoGetAttribute_int64(node, name.c_str(), &whole))) {
    if (attribute.kind == Kind::kInt) return whole;
    found = concat("the integer ", whole);
  } else if (const std::optional<std::string> text = read_string(node, name.c_str())) {
    if (attribute.kind == Kind::kText) return *text;
    const auto choice = std::ranges::find(attribute.choices, *text);
    if (choice != attribute.choices.end()) return int64_t{choice - attribute.choices.begin()};
    found = concat("'", printable(*text), "'");
  } else if (is_list_or_tensor(node, name.c_str())) {
    found = "a list or a tensor";
  } else if (attribute.required) {
    found = "missing";
  } else {
    return attribute.default_value;
  }
  fail(name, " is ", found, ", but must be ", expectation(attribute));
}

}  // namespace

Attributes read_attributes(const Schema& schema, const OrtKernelInfo* node) {
  Attributes attributes(schema.attributes);
  for (size_t i = 0; i < schema.attributes.size(); ++i) {
    attributes.values[i] = read_attribute(schema.attributes[i], node);
  }
  if (schema.check_attributes) schema.check_attributes(attributes);
  return attributes;
}

}  // namespace ort_ext::ort
