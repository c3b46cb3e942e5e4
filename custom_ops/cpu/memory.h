// Loads that widen a stored type to a vector's lanes, and stores that round back to it.
#pragma once

#include "cpu/vector.h"

ORT_EXT_BEGIN_ISA

// The lane type that carries a T between memory and registers.
template <class T>
using Carrier = std::conditional_t<kIsHalf<T>, uint16_t, T>;

template <class T, class V>
using CarrierTag = hn::Rebind<Carrier<T>, typename V::Tag>;

template <class V, class T>
HWY_INLINE V widen(hn::Vec<CarrierTag<T, V>> stored) {
  using D = typename V::Tag;
  if constexpr (kIsHalf<T>) {
    using Half = std::conditional_t<std::is_same_v<T, Float16>, hwy::float16_t, hwy::bfloat16_t>;
    const V wide = hn::PromoteTo(D(), hn::BitCast(hn::Rebind<Half, D>(), stored));
    if constexpr (HWY_TARGET == HWY_SSE2 && std::is_same_v<T, Float16>) {
      // Highway's emulation takes the exponent of infinity and NaN for an ordinary one.
      const V special = hn::Or(wide.raw, V(kInfinity<float>).raw);
      return select(magnitude(wide) > V(kHighest<Float16>), special, wide);
    }
    return wide;
  } else {
    return stored;
  }
}

// Rounds to nearest even, leaving the bfloat16 in the upper half of each lane. It needs no test for
// NaN: one that came from bfloat16 inputs, or from arithmetic, has a zero lower half.
template <class V>
HWY_INLINE auto round_to_upper_half(V v) {
  const hn::RebindToUnsigned<typename V::Tag> d;
  const auto bits = hn::BitCast(d, v.raw);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  return hn::Add(hn::Add(bits, hn::Set(d, 0x7fff)), odd);
}

template <class T, class V>
HWY_INLINE hn::Vec<CarrierTag<T, V>> narrow(V v) {
  const CarrierTag<T, V> carrier;
  if constexpr (std::is_same_v<T, Float16>) {
    return hn::BitCast(carrier, hn::DemoteTo(hn::Rebind<hwy::float16_t, typename V::Tag>(), v.raw));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return hn::TruncateTo(carrier, hn::ShiftRight<16>(round_to_upper_half(v)));
  } else {
    return v.raw;
  }
}

template <class V, class T>
HWY_INLINE V load(const T* from) {
  return widen<V, T>(hn::LoadU(CarrierTag<T, V>(), reinterpret_cast<const Carrier<T>*>(from)));
}

template <class V, class T>
HWY_INLINE void store(V v, T* to) {
  hn::StoreU(narrow<T>(v), CarrierTag<T, V>(), reinterpret_cast<Carrier<T>*>(to));
}

// GCC would otherwise load a vector again for each use, and an unaligned load is slow.
template <class Vector>
HWY_INLINE Vector in_register(Vector v) {
#if HWY_ARCH_X86
  asm("" : "+v"(v.raw));
#endif
  return v;
}

// These touch only the first `count` elements, which must be no more than the lanes. The other
// lanes load as 0. A CPU may still wait for every line under the vector, so prefetch them all.
template <class V, class T>
HWY_INLINE V load_first(const T* from, int64_t count) {
  return widen<V, T>(
      hn::LoadN(CarrierTag<T, V>(), reinterpret_cast<const Carrier<T>*>(from), count));
}

// The other lanes come from `others`.
template <class V, class T>
HWY_INLINE V load_first_or(V others, const T* from, int64_t count) {
  if constexpr (kIsHalf<T>) {
    return select(V::first(count), load_first<V>(from, count), others);
  } else {
    return hn::LoadNOr(others.raw, typename V::Tag(), from, count);
  }
}

template <class V, class T>
HWY_INLINE void store_first(V v, T* to, int64_t count) {
  hn::StoreN(narrow<T>(v), CarrierTag<T, V>(), reinterpret_cast<Carrier<T>*>(to), count);
}

// One element in every lane.
template <class V, class T>
HWY_INLINE V broadcast(T element) {
  return widen<V, T>(hn::Set(CarrierTag<T, V>(), std::bit_cast<Carrier<T>>(element)));
}

// A step of for_each_vector: a whole vector, or the shorter one at the end.
template <class V, bool kWhole>
struct Step {
  int64_t at, count;

  // `padding` fills the lanes past the end.
  template <class T>
  HWY_INLINE V load(const T* array, V padding) const {
    return kWhole ? load(array) : select(V::first(count), load(array), padding);
  }
  template <class T>
  HWY_INLINE V load(const T* array) const {
    return kWhole ? ORT_EXT_ISA::load<V>(array + at) : load_first<V>(array + at, count);
  }
  template <class T>
  HWY_INLINE void store(V v, T* array) const {
    kWhole ? ORT_EXT_ISA::store(v, array + at) : store_first(v, array + at, count);
  }
};

// Calls body(step) over [0, size), so that one body serves whole vectors and the tail.
template <class V, class Body>
HWY_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t at = 0;
  for (; at + V::kLanes <= size; at += V::kLanes) body(Step<V, true>{at, V::kLanes});
  if (at < size) body(Step<V, false>{at, size - at});
}

template <class T, class Number>
HWY_INLINE void fill(T* to, int64_t size, Number value) {
  using V = VectorOf<T>;
  for_each_vector<V>(size, [&](auto step) HWY_ATTR { step.store(V(value), to); });
}

// Between a stored type and the one that it is computed in, either way.
template <class From, class To>
HWY_INLINE void convert(const From* from, int64_t size, To* to) {
  for_each_vector<VectorOf<From>>(size,
                                  [&](auto step) HWY_ATTR { step.store(step.load(from), to); });
}

// Takes an address as a number, since one to prefetch may lie outside its array.
template <class T>
HWY_INLINE T* offset_by(T* base, uint64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(base) + bytes);
}

HWY_INLINE void prefetch(const void* base, uint64_t bytes = 0) {
  __builtin_prefetch(offset_by(base, bytes));
}

// Into the second-level cache, for what is needed a block from now.
HWY_INLINE void prefetch_bytes(const void* base, int64_t from, int64_t size) {
  for (int64_t at = from; at < from + size; at += kCacheLine) {
    __builtin_prefetch(offset_by(base, at), 0, 2);
  }
}

ORT_EXT_END_ISA
