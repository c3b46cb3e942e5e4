#include "core/dtype.h"

#include <iterator>

namespace ort_ext {

std::string_view name_of(DType type) {
  static constexpr std::string_view kNames[] = {
      "undefined", "float32", "uint8",     "int8",       "uint16",  "int16",
      "int32",     "int64",   "string",    "bool",       "float16", "float64",
      "uint32",    "uint64",  "complex64", "complex128", "bfloat16"};
  const auto code = static_cast<size_t>(type);
  return code < std::size(kNames) ? kNames[code] : "a type of 8 bits or fewer";
}

size_t size_of(DType type) {
  size_t size = 1;
  const auto measure = [&](auto element) { size = sizeof(element); };
  if (!FloatTypes::visit(type, measure)) IntegerTypes::visit(type, measure);
  return size;
}

}  // namespace ort_ext
