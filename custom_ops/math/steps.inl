// The element-wise steps of row programs. Needs reducers.inl and activations.inl.
//
// A step has the name and the meaning of an ONNX operator, or of one of ours. Its formula reads the
// operands x, y and z, and the attribute that it names, if any. A comparison gives 1 or 0.

// e^x over the whole range.
template <class V>
ORT_EXT_INLINE V any_exponential(V x) {
  if (!any(x > V(80))) [[likely]]
    return exponential(x).value();
  const V root = exponential(at_most(x * V(0.5), by_precision<V>(80, 700))).value();
  return select(x > V(80), root * root, exponential(at_most(x, V(80))).value());
}

struct Logarithm {
  template <class T>
  ORT_EXT_HOST_DEVICE T operator()(T x) const {
    return static_cast<T>(::log(static_cast<double>(x)));
  }
};

struct Arctangent {
  template <class T>
  ORT_EXT_HOST_DEVICE T operator()(T x) const {
    return static_cast<T>(::atan(static_cast<double>(x)));
  }
};

struct ErrorFunction {
  template <class T>
  ORT_EXT_HOST_DEVICE T operator()(T x) const {
    return static_cast<T>(::erf(static_cast<double>(x)));
  }
};

// Within 3 ULP in float32. It is 1 - e^(-a p(a)) for the size a of x, and 1 from 4 on.
template <class V>
ORT_EXT_INLINE V error_function(V x) {
  if constexpr (kIsFloat32<V>) {
    const V a = at_most(magnitude(x), V(4));
    const V p = polynomial(a, 1.12837921, 0.636616448, 0.102814932, -0.0193235968, 2.0869026e-4,
                           1.24950713e-3, -3.80224521e-4, 4.06104488e-5);
    return with_sign_of(exponential(-a * p).minus_one(), x);
  } else {
    return map_lanes(x, ErrorFunction{});
  }
}

// The product makes it NaN at infinity.
template <class V>
ORT_EXT_INLINE V cosine(V x) {
  return mul_add(sin_squared(V(0.5), x), V(-2), mul_add(x, V(0), V(1)));
}

// clang-format off
#define ORT_EXT_FOR_EACH_STEP(STEP)                                          \
  STEP(Add,            2, "",      x + y)                                    \
  STEP(Sub,            2, "",      x - y)                                    \
  STEP(Mul,            2, "",      x * y)                                    \
  STEP(Div,            2, "",      x / y)                                    \
  STEP(Max,            2, "",      Maximum::combine(x, y))                   \
  STEP(Min,            2, "",      Minimum::combine(x, y))                   \
  STEP(Less,           2, "",      select(x < y, V(1), V(0)))                \
  STEP(LessOrEqual,    2, "",      select(x <= y, V(1), V(0)))               \
  STEP(Greater,        2, "",      select(x > y, V(1), V(0)))                \
  STEP(GreaterOrEqual, 2, "",      select(x >= y, V(1), V(0)))               \
  STEP(Equal,          2, "",      select(x == y, V(1), V(0)))               \
  STEP(Where,          3, "",      select(x == V(0), z, y))                  \
  STEP(Neg,            1, "",      -x)                                       \
  STEP(Abs,            1, "",      magnitude(x))                             \
  STEP(Sqrt,           1, "",      square_root(x))                           \
  STEP(Reciprocal,     1, "",      V(1) / x)                                 \
  STEP(Exp,            1, "",      any_exponential(x))                       \
  STEP(Log,            1, "",      map_lanes(x, Logarithm{}))                \
  STEP(Sin,            1, "",      sin_of_twice(V(0.5), x))                  \
  STEP(Cos,            1, "",      cosine(x))                                \
  STEP(Atan,           1, "",      map_lanes(x, Arctangent{}))               \
  STEP(Erf,            1, "",      error_function(x))                        \
  STEP(Tanh,           1, "",      with_sign_of(positive_tanh(magnitude(x)), x)) \
  STEP(Sigmoid,        1, "",      times_sigmoid(V(1), x))                   \
  STEP(Swish,          1, "",      times_sigmoid(x, x))                      \
  STEP(LeakyRelu,      1, "alpha", select(x < V(0), V(alpha) * x, x))        \
  STEP(Relu,           1, "",      Relu{}.value(x))                          \
  STEP(Elu,            1, "alpha", Elu{alpha}.value(x))                      \
  STEP(Selu,           1, "",      Selu{}.value(x))                          \
  STEP(Softplus,       1, "",      Softplus{}.value(x))                      \
  STEP(Mish,           1, "",      Mish{}.value(x))                          \
  STEP(Lisht,          1, "",      Lisht{}.value(x))
// clang-format on

#define ORT_EXT_DEFINE_STEP(Name, operands, attribute, formula)                          \
  struct Name##Step {                                                                    \
    static constexpr const char *kName = #Name, *kAttribute = attribute;                 \
    static constexpr int kOperands = operands;                                           \
    float alpha = 0;                                                                     \
    template <class V>                                                                   \
    ORT_EXT_INLINE V operator()(V x, [[maybe_unused]] V y, [[maybe_unused]] V z) const { \
      return formula;                                                                    \
    }                                                                                    \
  };
ORT_EXT_FOR_EACH_STEP(ORT_EXT_DEFINE_STEP)
#undef ORT_EXT_DEFINE_STEP

// These cost so little that they share the pass of an Add before them.
template <class Step>
inline constexpr bool kCanFollowAdd =
    std::is_same_v<Step, ReluStep> || std::is_same_v<Step, LeakyReluStep>;

// Calls visit(Step{}) for each, in the table's order.
template <class Visit>
ORT_EXT_INLINE void for_each_step(Visit visit) {
#define ORT_EXT_VISIT_STEP(Name, ...) visit(Name##Step{});
  ORT_EXT_FOR_EACH_STEP(ORT_EXT_VISIT_STEP)
#undef ORT_EXT_VISIT_STEP
}
#undef ORT_EXT_FOR_EACH_STEP
