// Enough JSON to describe the library to Python.
#pragma once

#include <string>
#include <string_view>

namespace ort_ext::json {

inline std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c >= ' ' && c <= '~' ? c : '?';
  }
  return quoted + '"';
}

inline std::string_view boolean(bool value) { return value ? "true" : "false"; }

template <class Items, class ToJson>
std::string list(const Items& items, ToJson to_json) {
  std::string text = "[";
  for (const auto& item : items) text += (text.size() > 1 ? ", " : "") + to_json(item);
  return text + "]";
}

}  // namespace ort_ext::json
