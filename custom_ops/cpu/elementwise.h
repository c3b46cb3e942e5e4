// The one loop behind every element-wise operator. A formula is instantiated only as a Loop;
// threads, broadcasting and tails are handled once, in elementwise.cc.
#pragma once

#include <utility>

#include "core/context.h"
#include "cpu/memory.h"
#include "ops/broadcast.h"

ORT_EXT_BEGIN_ISA

// A Loop is always given a multiple of this many elements.
inline constexpr int64_t kLoopStep = 2 * HWY_MAX_BYTES;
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
  streams ? hn::Stream(v, d, lanes) : hn::StoreU(v, d, lanes);
}

// Two vectors, so that the half types too move a full register at a time.
template <class T>
struct Pair {
  using V = VectorOf<T>;
  using Words = hn::RebindToUnsigned<typename V::Tag>;
  using Halves = hn::Repartition<uint16_t, Words>;

  V first, second;

  // bfloat16 is split into even and odd elements, which takes no shuffle.
  HWY_INLINE static Pair from(const T* elements) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto words =
          hn::BitCast(Words(), hn::LoadU(Halves(), reinterpret_cast<const uint16_t*>(elements)));
      const typename V::Tag d;
      return {hn::BitCast(d, hn::ShiftLeft<16>(words)),
              hn::BitCast(d, hn::And(words, hn::Set(Words(), 0xffff0000u)))};
    } else {
      return {load<V>(elements), load<V>(elements + V::kLanes)};
    }
  }

  HWY_INLINE void to(T* elements, bool streams) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto words = hn::OrAnd(hn::ShiftRight<16>(round_to_upper_half(first)),
                                   round_to_upper_half(second), hn::Set(Words(), 0xffff0000u));
      write(hn::BitCast(Halves(), words), Halves(), elements, streams);
    } else if constexpr (std::is_same_v<T, Float16>) {
      write(hn::Combine(Halves(), narrow<T>(second), narrow<T>(first)), Halves(), elements,
            streams);
    } else {
      write(first.raw, typename V::Tag(), elements, streams);
      write(second.raw, typename V::Tag(), elements + V::kLanes, streams);
    }
  }
};

template <class T, class Function, size_t... kInputs>
void formula_loop(const void* state, const Span& span) {
  // Copies, which the stores cannot alias.
  const Function function = *static_cast<const Function*>(state);
  const auto [inputs, out, size, streams] = span;
  for (int64_t i = 0; i < size; i += 2 * VectorOf<T>::kLanes) {
    const Pair<T> pairs[] = {Pair<T>::from(static_cast<const T*>(inputs[kInputs]) + i)...};
    const Pair<T> result = {function(pairs[kInputs].first...), function(pairs[kInputs].second...)};
    result.to(static_cast<T*>(out) + i, streams);
  }
}

// The loop that calls Function with `operands` vectors. Only the arities it takes are compiled.
template <class T, class Function, size_t... kInputs>
Loop loop_for(size_t operands) {
  if constexpr (std::is_invocable_v<Function, decltype(void(kInputs), VectorOf<T>())...>) {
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
