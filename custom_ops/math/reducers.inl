// The four ways to combine messages, and the step from a total to an output. Needs functions.inl.

struct Sum {
  template <class V>
  ORT_EXT_INLINE static V identity() {
    return V(0);
  }
  template <class V>
  ORT_EXT_INLINE static V combine(V total, V x) {
    return add(total, x);
  }
};

struct Product {
  template <class V>
  ORT_EXT_INLINE static V identity() {
    return V(1);
  }
  template <class V>
  ORT_EXT_INLINE static V combine(V total, V x) {
    return multiply(total, x);
  }
};

// A NaN on either side survives.
template <bool kLargest>
struct Extremum {
  template <class V>
  ORT_EXT_INLINE static V identity() {
    if constexpr (kIsInteger<V>) {
      return finite_identity<Lane<V>, V>();
    } else {
      return V(kLargest ? -kInfinity<Lane<V>> : kInfinity<Lane<V>>);
    }
  }
  template <class Stored, class V>
  ORT_EXT_INLINE static V finite_identity() {
    return V(kLargest ? +kLowest<Stored> : +kHighest<Stored>);
  }
  template <class V>
  ORT_EXT_INLINE static V combine(V total, V x) {
    const V ordered = kLargest ? at_least(total, x) : at_most(total, x);
    if constexpr (kIsInteger<V>) {
      return ordered;
    } else {
      return select(is_nan(x), x, ordered);
    }
  }
};

using Minimum = Extremum<false>;
using Maximum = Extremum<true>;

// Calls function(Reducer{}).
template <class Function>
ORT_EXT_INLINE void visit_reducer(Reduction reduction, Function function) {
  if (reduction == Reduction::kProd) return function(Product{});
  if (reduction == Reduction::kMin) return function(Minimum{});
  if (reduction == Reduction::kMax) return function(Maximum{});
  function(Sum{});
}

// A count of messages as finish() takes it; it saturates for int32.
template <class Number>
ORT_EXT_INLINE Number count_as(int64_t count) {
  if constexpr (std::is_same_v<Number, int32_t>) count = at_most(count, int64_t{INT32_MAX - 1});
  return static_cast<Number>(count);
}

// The output for a segment whose `count` messages combined to `total`. `base` is read only if
// `how` starts from it, and `count` only if how.needs_count().
template <class Reducer, class Stored, class V>
ORT_EXT_INLINE V finish(Finish how, V total, V count, V base) {
  constexpr bool kOrders = std::is_same_v<Reducer, Minimum> || std::is_same_v<Reducer, Maximum>;
  if constexpr (kOrders) {
    if (how.start == Start::kExtreme) {
      return Reducer::combine(total, Reducer::template finite_identity<Stored, V>());
    }
  }
  if (how.start == Start::kBase) {
    total = Reducer::combine(base, total);
    count = count + V(1);
  }
  if constexpr (std::is_same_v<Reducer, Sum>) {
    if (how.reduction == Reduction::kMean) total = total / at_least(count, V(1));
    if constexpr (!kIsInteger<V>) {
      if (how.reduction == Reduction::kSqrtN) total = total / square_root(at_least(count, V(1)));
    }
  }
  if (how.start == Start::kBaseIfEmpty) return select(count == V(0), base, total);
  return kOrders && how.start == Start::kNothing ? select(count == V(0), V(0), total) : total;
}
