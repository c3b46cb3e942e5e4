// The primitives that formulas are written in, for one number at a time.
//
// A formula is a template on its value type V: a plain number on CUDA and in scalar loops, or a
// vector, for which cpu/vector.h overloads these same names. It may also use V(constant), + - * /,
// comparisons, and & | on their results. Both arms of a select are evaluated.
//
// The .inl files hold the formulas. A back end includes them inside its own namespace, after this
// header, so that they are compiled for its instruction set.
#pragma once

#include <math.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/dtype.h"
#include "math/reduction.h"

#define ORT_EXT_INLINE ORT_EXT_HOST_DEVICE inline __attribute__((always_inline))

namespace ort_ext {

template <class V>
struct LaneOf {
  using Type = typename V::Lane;
};
template <class V>
  requires std::is_arithmetic_v<V>
struct LaneOf<V> {
  using Type = V;
};

template <class V>
using Lane = typename LaneOf<V>::Type;

template <class V>
inline constexpr bool kIsFloat32 = std::is_same_v<Lane<V>, float>;

// V says that it will be rounded to a half type, so that 14 good bits are enough.
template <class V>
inline constexpr bool kIsCoarse = false;
template <class V>
  requires kIsHalf<typename V::Stored>
inline constexpr bool kIsCoarse<V> = true;

template <class V>
inline constexpr bool kIsInteger = std::is_integral_v<Lane<V>>;

// The largest finite value of a stored type, in the type that it is computed in.
template <class T>
inline constexpr Compute<T> kHighest = std::numeric_limits<T>::max();
template <>
inline constexpr float kHighest<Float16> = 65504.0f;
template <>
inline constexpr float kHighest<BFloat16> = 0x1.fep127f;

template <class T>
inline constexpr Compute<T> kLowest = -kHighest<T> - std::is_integral_v<T>;

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

namespace scalar {

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <Number T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class To, class From>
ORT_EXT_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <Number T>
ORT_EXT_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

ORT_EXT_INLINE bool any(bool condition) { return condition; }
ORT_EXT_INLINE bool all(bool condition) { return condition; }

// Both keep a NaN in x, and ignore one in the bound.
template <Number T>
ORT_EXT_INLINE T at_least(T x, T bound) {
  return x < bound ? bound : x;
}
template <Number T>
ORT_EXT_INLINE T at_most(T x, T bound) {
  return x > bound ? bound : x;
}

template <Number T>
ORT_EXT_INLINE bool either_is_nan(T a, T b) {
  return a != a || b != b;
}

ORT_EXT_INLINE float magnitude(float x) { return ::fabsf(x); }
ORT_EXT_INLINE double magnitude(double x) { return ::fabs(x); }

// `size` must not be negative.
ORT_EXT_INLINE float with_sign_of(float size, float sign) { return ::copysignf(size, sign); }
ORT_EXT_INLINE double with_sign_of(double size, double sign) { return ::copysign(size, sign); }

ORT_EXT_INLINE float square_root(float x) { return ::sqrtf(x); }
ORT_EXT_INLINE double square_root(double x) { return ::sqrt(x); }

// a * b + c. It is rounded twice on baseline x86-64, so no formula may depend on fusion.
ORT_EXT_INLINE float mul_add(float a, float b, float c) { return ::fmaf(a, b, c); }
ORT_EXT_INLINE double mul_add(double a, double b, double c) { return ::fma(a, b, c); }

// Signed integers wrap in these, which + and * do not promise.
template <Number T>
ORT_EXT_INLINE T add(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<Bits<T>>(a) + static_cast<Bits<T>>(b));
  } else {
    return a + b;
  }
}
template <Number T>
ORT_EXT_INLINE T multiply(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<Bits<T>>(a) * static_cast<Bits<T>>(b));
  } else {
    return a * b;
  }
}

// Moves the lowest bits of a float's significand into the exponent field, and clears the rest.
template <Number T>
ORT_EXT_INLINE T low_bits_as_exponent(T x) {
  return same_bits<T>(same_bits<Bits<T>>(x) << (std::numeric_limits<T>::digits - 1));
}

template <Number T>
ORT_EXT_INLINE bool lowest_bit_is_set(T x) {
  return same_bits<Bits<T>>(x) & 1;
}

// For rare cases that are not worth a vector formula.
template <Number T, class Function>
ORT_EXT_INLINE T map_lanes(T x, Function function) {
  return function(x);
}

}  // namespace scalar
}  // namespace ort_ext

// Declares the scalar primitives in a back end's namespace, beside its own overloads.
#define ORT_EXT_USE_SCALAR_PRIMITIVES                                                      \
  using scalar::select, scalar::any, scalar::all, scalar::at_least, scalar::at_most,       \
      scalar::either_is_nan, scalar::magnitude, scalar::with_sign_of, scalar::square_root, \
      scalar::mul_add, scalar::add, scalar::multiply, scalar::low_bits_as_exponent,        \
      scalar::lowest_bit_is_set, scalar::map_lanes
