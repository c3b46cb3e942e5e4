// The formulas' primitives on Highway vectors, and the formulas compiled with them.
//
// Everything under cpu/ but dispatch.cc is compiled once for each instruction set, and sits between
// ORT_EXT_BEGIN_ISA and ORT_EXT_END_ISA. Headers must be included outside of those, or their inline
// functions would be built with instructions that the machine may lack.
#pragma once

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>

#include "math/primitives.h"

#define ORT_EXT_BEGIN_ISA \
  HWY_BEFORE_NAMESPACE(); \
  namespace ort_ext::cpu::ORT_EXT_ISA {
#define ORT_EXT_END_ISA \
  }                     \
  HWY_AFTER_NAMESPACE();

ORT_EXT_BEGIN_ISA

namespace hn = hwy::HWY_NAMESPACE;
ORT_EXT_USE_SCALAR_PRIMITIVES;

inline constexpr int kCacheLine = 64;

template <class D>
struct Mask {
  hn::Mask<D> raw;

  HWY_INLINE Mask operator&(Mask other) const { return {hn::And(raw, other.raw)}; }
  HWY_INLINE Mask operator|(Mask other) const { return {hn::Or(raw, other.raw)}; }
  HWY_INLINE Mask operator!() const { return {hn::Not(raw)}; }
  HWY_INLINE int count() const { return static_cast<int>(hn::CountTrue(D(), raw)); }
};

template <class D>
struct Vec {
  using Tag = D;
  using Lane = hn::TFromD<D>;
  static constexpr int kLanes = hn::MaxLanes(D());

  hn::Vec<D> raw;

  Vec() = default;
  HWY_INLINE Vec(hn::Vec<D> raw) : raw(raw) {}
  template <scalar::Number T>
  HWY_INLINE explicit Vec(T value) : raw(hn::Set(D(), static_cast<Lane>(value))) {}

  HWY_INLINE static Mask<D> first(int64_t lanes) { return {hn::FirstN(D(), lanes)}; }
  HWY_INLINE Lane lane0() const { return hn::GetLane(raw); }

  HWY_INLINE Vec operator-() const { return hn::Neg(raw); }
  HWY_INLINE Vec operator+(Vec other) const { return hn::Add(raw, other.raw); }
  HWY_INLINE Vec operator-(Vec other) const { return hn::Sub(raw, other.raw); }
  HWY_INLINE Vec operator*(Vec other) const { return hn::Mul(raw, other.raw); }
  HWY_INLINE Vec operator/(Vec other) const { return hn::Div(raw, other.raw); }
  HWY_INLINE Mask<D> operator==(Vec other) const { return {hn::Eq(raw, other.raw)}; }
  HWY_INLINE Mask<D> operator<(Vec other) const { return {hn::Lt(raw, other.raw)}; }
  HWY_INLINE Mask<D> operator>(Vec other) const { return {hn::Gt(raw, other.raw)}; }
  HWY_INLINE Mask<D> operator<=(Vec other) const { return {hn::Le(raw, other.raw)}; }
  HWY_INLINE Mask<D> operator>=(Vec other) const { return {hn::Ge(raw, other.raw)}; }
};

// The widest vector for computing on T, or one of at most kLimit lanes.
template <class T, size_t kLimit = HWY_MAX_BYTES>
using VectorOf = Vec<hn::CappedTag<Compute<T>, kLimit>>;

template <class D>
HWY_INLINE Vec<D> select(Mask<D> condition, Vec<D> yes, Vec<D> no) {
  return hn::IfThenElse(condition.raw, yes.raw, no.raw);
}

template <class D>
HWY_INLINE bool any(Mask<D> condition) {
  return !hn::AllFalse(D(), condition.raw);
}

template <class D>
HWY_INLINE bool all(Mask<D> condition) {
  return hn::AllTrue(D(), condition.raw);
}

// x86's min and max return their second operand if either is NaN, which is what these promise.
template <class D>
HWY_INLINE Vec<D> at_least(Vec<D> x, Vec<D> bound) {
  if (HWY_ARCH_X86 || kIsInteger<Vec<D>>) return hn::Max(bound.raw, x.raw);
  return select(x < bound, bound, x);
}
template <class D>
HWY_INLINE Vec<D> at_most(Vec<D> x, Vec<D> bound) {
  if (HWY_ARCH_X86 || kIsInteger<Vec<D>>) return hn::Min(bound.raw, x.raw);
  return select(x > bound, bound, x);
}

template <class D>
HWY_INLINE Mask<D> either_is_nan(Vec<D> a, Vec<D> b) {
  return {hn::IsEitherNaN(a.raw, b.raw)};
}

template <class D>
HWY_INLINE Vec<D> magnitude(Vec<D> x) {
  return hn::Abs(x.raw);
}

template <class D>
HWY_INLINE Vec<D> with_sign_of(Vec<D> size, Vec<D> sign) {
  return hn::CopySign(size.raw, sign.raw);
}

template <class D>
HWY_INLINE Vec<D> square_root(Vec<D> x) {
  return hn::Sqrt(x.raw);
}

template <class D>
HWY_INLINE Vec<D> mul_add(Vec<D> a, Vec<D> b, Vec<D> c) {
  return hn::MulAdd(a.raw, b.raw, c.raw);
}

template <class D>
HWY_INLINE Vec<D> add(Vec<D> a, Vec<D> b) {
  return a + b;
}
template <class D>
HWY_INLINE Vec<D> multiply(Vec<D> a, Vec<D> b) {
  return a * b;
}

template <class D>
HWY_INLINE Vec<D> low_bits_as_exponent(Vec<D> x) {
  constexpr int kShift = std::numeric_limits<hn::TFromD<D>>::digits - 1;
  return hn::BitCast(D(), hn::ShiftLeft<kShift>(hn::BitCast(hn::RebindToUnsigned<D>(), x.raw)));
}

template <class D>
HWY_INLINE Mask<D> lowest_bit_is_set(Vec<D> x) {
  const hn::RebindToUnsigned<D> bits;
  return {hn::RebindMask(D(), hn::TestBit(hn::BitCast(bits, x.raw), hn::Set(bits, 1)))};
}

template <class D, class Function>
HWY_NOINLINE Vec<D> map_lanes(Vec<D> x, Function function) {
  hn::TFromD<D> lanes[Vec<D>::kLanes];
  hn::StoreU(x.raw, D(), lanes);
  for (auto& lane : lanes) lane = function(lane);
  return hn::LoadU(D(), lanes);
}

#include "math/functions.inl"
#include "math/reducers.inl"

// Combines all lanes, and gives the result in each.
template <class Reducer, class V>
HWY_INLINE V across_lanes(V v) {
  const typename V::Tag d;
  if constexpr (V::kLanes >= 16) v = Reducer::combine(v, V(hn::Reverse(d, v.raw)));
  if constexpr (V::kLanes >= 8) v = Reducer::combine(v, V(hn::Reverse8(d, v.raw)));
  if constexpr (V::kLanes >= 4) v = Reducer::combine(v, V(hn::Reverse4(d, v.raw)));
  if constexpr (V::kLanes >= 2) v = Reducer::combine(v, V(hn::Reverse2(d, v.raw)));
  return v;
}

// Lane j of vector i trades places with lane i of vector j.
template <class V>
HWY_INLINE void transpose(V (&vectors)[V::kLanes]) {
  constexpr int kHalf = V::kLanes / 2;
  const typename V::Tag d;
#pragma GCC unroll 4
  for (int round = 1; round < V::kLanes; round *= 2) {
    V mixed[V::kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(d, vectors[i].raw, vectors[i + kHalf].raw);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(d, vectors[i].raw, vectors[i + kHalf].raw);
    }
#pragma GCC unroll 16
    for (int i = 0; i < V::kLanes; ++i) vectors[i] = mixed[i];
  }
}

ORT_EXT_END_ISA
