// Errors for the user. The adapter puts the operator's name in front.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/dtype.h"

namespace ort_ext {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Python could not decode a message that holds arbitrary bytes.
std::string printable(std::string_view text);

inline std::string to_text(std::string_view text) { return std::string(text); }
inline std::string to_text(DType type) { return std::string(name_of(type)); }
std::string to_text(float value);
std::string to_text(const std::vector<int64_t>& shape);

template <class T>
  requires std::is_integral_v<T>
std::string to_text(T value) {
  return std::to_string(value);
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  return (to_text(parts) + ...);
}

// "a, b or c"
template <class T>
std::string one_of(const std::vector<T>& options) {
  std::string text;
  for (size_t i = 0; i < options.size(); ++i) {
    text += concat(i == 0 ? "" : i + 1 < options.size() ? ", " : " or ", options[i]);
  }
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace ort_ext
