// The one loop behind every element-wise operator. A formula is instantiated only as a Loop;
// threads, broadcasting and tails are handled once, in elementwise.cc.
#pragma once

#include <utility>

#include "core/context.h"
#include "cpu/bundle.h"
#include "cpu/memory.h"
#include "ops/broadcast.h"

ORT_EXT_BEGIN_ISA

// A Loop is always given a multiple of this many elements.
inline constexpr int64_t kLoopStep = kBundleSize * HWY_MAX_BYTES;
inline constexpr size_t kMaxOperands = 4;

struct Span {
  std::array<const void*, kMaxOperands> inputs;
  void* out;  // May be the same as an input.
  int64_t size;
  bool streams;  // Bypass the cache; `out` is then aligned.
};

using Loop = void (*)(const void* function, const Span& span);

void run_elementwise(Context& context, const ElementwisePlan& plan, Loop loop, const void* function,
                     DType out_type);

template <class D>
HWY_INLINE void write(hn::Vec<D> v, D d, void* to, bool streams) {
  auto* lanes = static_cast<hn::TFromD<D>*>(to);
  // Stream writes 16 bytes at the least.
  streams&& d.MaxBytes() >= 16 ? hn::Stream(v, d, lanes) : hn::StoreU(v, d, lanes);
}

// bfloat16 is split into even and odd elements, which takes no shuffle.
template <class T>
HWY_INLINE Bundle<T> load_bundle(const T* elements) {
  using V = VectorOf<T>;
  Bundle<T> bundle;
#pragma GCC unroll 4
  for (size_t i = 0; i < kBundleSize; i += 2, elements += 2 * V::kLanes) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const typename V::Tag d;
      const hn::RebindToUnsigned<typename V::Tag> words;
      const hn::Repartition<uint16_t, typename V::Tag> halves;
      const auto both = hn::BitCast(
          words, in_register(hn::LoadU(halves, reinterpret_cast<const uint16_t*>(elements))));
      bundle.parts[i] = hn::BitCast(d, hn::ShiftLeft<16>(both));
      bundle.parts[i + 1] = hn::BitCast(d, hn::And(both, hn::Set(words, 0xffff0000u)));
    } else {
      bundle.parts[i] = in_register(load<V>(elements).raw);
      bundle.parts[i + 1] = in_register(load<V>(elements + V::kLanes).raw);
    }
  }
  return bundle;
}

// Writes vector(0) to vector(kCount - 1). All are made first, lest the branch split their steps.
template <size_t kCount, class D, class Make>
HWY_INLINE void write_each(Make vector, D d, void* to, bool streams) {
  hn::Vec<D> vectors[kCount];
#pragma GCC unroll 4
  for (size_t i = 0; i < kCount; ++i) vectors[i] = in_register(vector(i));
#pragma GCC unroll 4
  for (size_t i = 0; i < kCount; ++i)
    write(vectors[i], d, offset_by(to, i * d.MaxBytes()), streams);
}

template <class T>
HWY_INLINE void write_bundle(const Bundle<T>& bundle, T* elements, bool streams) {
  using V = VectorOf<T>;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const hn::RebindToUnsigned<typename V::Tag> words;
    const hn::Repartition<uint16_t, typename V::Tag> halves;
    const auto pair = [&](size_t i) HWY_ATTR {
      const auto even = hn::ShiftRight<16>(round_to_upper_half(bundle.parts[2 * i]));
      const auto odd = round_to_upper_half(bundle.parts[2 * i + 1]);
      return hn::BitCast(halves, hn::OrAnd(even, odd, hn::Set(words, 0xffff0000u)));
    };
    write_each<kBundleSize / 2>(pair, halves, elements, streams);
  } else {
    const auto part = [&](size_t i) HWY_ATTR { return narrow<T>(bundle.parts[i]); };
    write_each<kBundleSize>(part, CarrierTag<T, V>(), elements, streams);
  }
}

template <class T, class Function, size_t... kInputs>
void formula_loop(const void* state, const Span& span) {
  // Copies, which the stores cannot alias.
  const Function function = *static_cast<const Function*>(state);
  const auto [inputs, out, size, streams] = span;
  for (int64_t i = 0; i < size; i += kBundleSize * VectorOf<T>::kLanes) {
    const Bundle<T> result = function(load_bundle(static_cast<const T*>(inputs[kInputs]) + i)...);
    write_bundle(result, static_cast<T*>(out) + i, streams);
  }
}

// The loop that calls Function with `operands` vectors. Only the arities it takes are compiled.
template <class T, class Function, size_t... kInputs>
Loop loop_for(size_t operands) {
  if constexpr (std::is_invocable_v<Function, decltype(void(kInputs), Bundle<T>())...>) {
    if (operands == sizeof...(kInputs)) return formula_loop<T, Function, kInputs...>;
  }
  if constexpr (sizeof...(kInputs) < kMaxOperands) {
    return loop_for<T, Function, kInputs..., sizeof...(kInputs)>(operands);
  } else {
    return nullptr;
  }
}

// Output 0 becomes function(operands...). False if the plan's type is not one of TypeList.
template <class TypeList, class Function>
bool map_elements(Context& context, const ElementwisePlan& plan, const Function& function) {
  return TypeList::visit(plan.type, [&]<class T>(T) {
    run_elementwise(context, plan, loop_for<T, Function>(plan.operands.size()), &function,
                    plan.type);
  });
}

ORT_EXT_END_ISA
