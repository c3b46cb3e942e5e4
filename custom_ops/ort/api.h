// The runtime's C API, with statuses turned into exceptions on the way in and back on the way out.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>

#include "core/tensor.h"

namespace ort_ext::ort {

inline constexpr uint32_t kApiVersion = 24;
inline constexpr char kOldestRuntime[] = "1.24.4";

// Set by RegisterCustomOps, before anything else here can run.
void set_api(const OrtApi* api);
const OrtApi& api();

// Throws the status's message, if there is one.
void check(OrtStatus* status);

// Drops the status.
bool succeeds(OrtStatus* status);

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Shape shape_of(const OrtTensorTypeAndShapeInfo* info);

// No exception may cross into the runtime.
template <class Function>
OrtStatus* status_of(std::string_view subject, Function function) noexcept {
  try {
    function();
    return nullptr;
  } catch (const Error& error) {
    return api().CreateStatus(ORT_INVALID_ARGUMENT, concat(subject, ": ", error.what()).c_str());
  } catch (const std::exception& error) {
    return api().CreateStatus(ORT_FAIL, concat(subject, ": ", error.what()).c_str());
  }
}

}  // namespace ort_ext::ort
