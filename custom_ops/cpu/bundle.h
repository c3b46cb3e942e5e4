// The formulas' primitives on several vectors at once.
//
// A formula is a long chain in which each step waits for the last. Taking each step for a few
// vectors together keeps the processor's units busy, and one test for a rare case serves them all.
#pragma once

#include "cpu/vector.h"

ORT_EXT_BEGIN_ISA

inline constexpr size_t kBundleSize = 4;

// A function's body, which makes a Result of `expression` for each index i.
#define ORT_EXT_EACH_PART(Result, expression)                                                      \
  {                                                                                                \
    Result result;                                                                                 \
    _Pragma("GCC unroll 4") for (size_t i = 0; i < kBundleSize; ++i) result.parts[i] = expression; \
    return result;                                                                                 \
  }
#define ORT_EXT_OPERATOR(Result, op)                 \
  HWY_INLINE Result operator op(const Bundle& other) \
      const ORT_EXT_EACH_PART(Result, parts[i] op other.parts[i])

// Vectors, or their masks, for elements that are stored as T.
template <class T, class Part = VectorOf<T>>
struct Bundle {
  using Stored = T;
  using Lane = Compute<T>;
  using Masks = Bundle<T, Mask<typename VectorOf<T>::Tag>>;

  Part parts[kBundleSize];

  Bundle() = default;
  template <scalar::Number Number>
  HWY_INLINE explicit Bundle(Number value) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kBundleSize; ++i) parts[i] = Part(value);
  }

  ORT_EXT_OPERATOR(Bundle, +);
  ORT_EXT_OPERATOR(Bundle, -);
  ORT_EXT_OPERATOR(Bundle, *);
  ORT_EXT_OPERATOR(Bundle, /);
  ORT_EXT_OPERATOR(Bundle, &);
  ORT_EXT_OPERATOR(Bundle, |);
  ORT_EXT_OPERATOR(Masks, ==);
  ORT_EXT_OPERATOR(Masks, <);
  ORT_EXT_OPERATOR(Masks, >);
  ORT_EXT_OPERATOR(Masks, <=);
  ORT_EXT_OPERATOR(Masks, >=);
  HWY_INLINE Bundle operator-() const ORT_EXT_EACH_PART(Bundle, -parts[i]);
};

#define ORT_EXT_PRIMITIVE(Result, name)                                     \
  template <class T, class Part, class... Rest>                             \
  HWY_INLINE Result name(const Bundle<T, Part>& first, const Rest&... rest) \
      ORT_EXT_EACH_PART(Result, name(first.parts[i], rest.parts[i]...))
ORT_EXT_PRIMITIVE(Bundle<T>, select);
ORT_EXT_PRIMITIVE(Bundle<T>, at_least);
ORT_EXT_PRIMITIVE(Bundle<T>, at_most);
ORT_EXT_PRIMITIVE(Bundle<T>, magnitude);
ORT_EXT_PRIMITIVE(Bundle<T>, with_sign_of);
ORT_EXT_PRIMITIVE(Bundle<T>, square_root);
ORT_EXT_PRIMITIVE(Bundle<T>, mul_add);
ORT_EXT_PRIMITIVE(Bundle<T>, add);
ORT_EXT_PRIMITIVE(Bundle<T>, multiply);
ORT_EXT_PRIMITIVE(Bundle<T>, low_bits_as_exponent);
ORT_EXT_PRIMITIVE(typename Bundle<T>::Masks, either_is_nan);
ORT_EXT_PRIMITIVE(typename Bundle<T>::Masks, lowest_bit_is_set);

template <class T, class Function>
HWY_INLINE Bundle<T> map_lanes(const Bundle<T>& x, Function function)
    ORT_EXT_EACH_PART(Bundle<T>, map_lanes(x.parts[i], function));

#undef ORT_EXT_PRIMITIVE
#undef ORT_EXT_OPERATOR
#undef ORT_EXT_EACH_PART

template <class T, class D>
HWY_INLINE bool any(const Bundle<T, Mask<D>>& condition) {
  Mask<D> either = condition.parts[0];
#pragma GCC unroll 4
  for (size_t i = 1; i < kBundleSize; ++i) either = either | condition.parts[i];
  return any(either);
}

template <class T, class D>
HWY_INLINE bool all(const Bundle<T, Mask<D>>& condition) {
  Mask<D> each = condition.parts[0];
#pragma GCC unroll 4
  for (size_t i = 1; i < kBundleSize; ++i) each = each & condition.parts[i];
  return all(each);
}

ORT_EXT_END_ISA
