// Element types, and the step from a run-time type code to a C++ type.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>

#ifdef __CUDACC__
#define ORT_EXT_HOST_DEVICE __host__ __device__
#else
#define ORT_EXT_HOST_DEVICE
#endif

namespace ort_ext {

// The values are ONNX's, so they cross to the runtime and to Python unchanged.
enum class DType : int {
  kUndefined = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kString = 8,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
  kBFloat16 = 16,
};

// Storage only: each back end converts these with its own instructions.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// The type that T is computed and accumulated in.
template <class T>
using Compute = std::conditional_t<kIsHalf<T>, float, T>;

template <class T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, float>) return DType::kFloat32;
  if (std::is_same_v<T, double>) return DType::kFloat64;
  if (std::is_same_v<T, Float16>) return DType::kFloat16;
  if (std::is_same_v<T, BFloat16>) return DType::kBFloat16;
  constexpr bool is_signed = std::is_signed_v<T>;
  if (sizeof(T) == 1) return is_signed ? DType::kInt8 : DType::kUint8;
  if (sizeof(T) == 2) return is_signed ? DType::kInt16 : DType::kUint16;
  if (sizeof(T) == 4) return is_signed ? DType::kInt32 : DType::kUint32;
  return is_signed ? DType::kInt64 : DType::kUint64;
}

std::string_view name_of(DType type);
size_t size_of(DType type);

// The size of Compute<T>, for a float type or a wide integer.
inline size_t compute_size_of(DType type) { return std::max(size_of(type), sizeof(float)); }

// One list serves a schema, through codes(), and its kernels, through visit().
template <class... Ts>
struct Types {
  template <class... More>
  using With = Types<Ts..., More...>;

  static std::vector<DType> codes() { return {dtype_of<Ts>()...}; }

  // Calls function(T{}) for the T that `type` stands for; false if there is none.
  template <class Function>
  static bool visit(DType type, Function&& function) {
    return ((type == dtype_of<Ts>() && (function(Ts{}), true)) || ...);
  }
};

using FloatTypes = Types<float, double, Float16, BFloat16>;
using IndexTypes = Types<int32_t, int64_t>;
using IntegerTypes = IndexTypes::With<int8_t, int16_t, uint8_t, uint16_t, uint32_t, uint64_t>;

inline std::vector<DType> float_and_integer_codes() {
  std::vector<DType> codes = FloatTypes::codes();
  for (DType code : IntegerTypes::codes()) codes.push_back(code);
  return codes;
}

}  // namespace ort_ext
