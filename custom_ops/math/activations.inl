// Each activation's value and gradient, for every back end. Needs functions.inl.
//
// The textbook forms cancel near 0 and overflow far from it; these hold a few ULP over the whole
// range. Where a slope can underflow, dy is multiplied by its square root twice, since the product
// may be a normal number although the slope is not.

// `slope` between the bounds, 0 from them outward, and NaN if x is.
template <class V>
ORT_EXT_INLINE V slope_between(V x, V low, V high, V slope) {
  return select((x <= low) | (x >= high), V(0), mul_add(x, V(0), slope));
}

struct Lisht {
  static constexpr const char* kName = "Lisht";

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return magnitude(x) * positive_tanh(magnitude(x));
  }

  // tanh x + x sech^2 x, where sech^2 x = (1 - tanh x) (1 + tanh x).
  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    const V a = at_most(magnitude(x), V(kTanhSaturates));
    const TanhFraction<V> tanh(a);
    const V top = tanh.top(), bottom = tanh.bottom();
    const V slope = mul_add(top, bottom, a * tanh.gap() * (bottom + top)) / (bottom * bottom);
    return dy * with_sign_of(slope, x);
  }
};

struct Selu {
  static constexpr const char* kName = "Selu";
  static constexpr double kScale = 1.0507009873554804934, kSaturation = 1.7580993408473768599;

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return select(x < V(0), V(kSaturation) * exponential(x).minus_one(), V(kScale) * x);
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V y) const {
    return dy * select(y >= V(0), V(kScale), y + V(kSaturation));
  }
};

struct Elu {
  static constexpr const char* kName = "Elu";
  float alpha;

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return select(x < V(0), V(alpha) * exponential(x).minus_one(), x);
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V y) const {
    return select(y >= V(0), dy, dy * (y + V(alpha)));
  }
};

struct Relu {
  static constexpr const char* kName = "Relu";

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return at_least(x, V(0));
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    return dy * select(x > V(0), V(1), at_least(x, V(0)));
  }
};

struct Relu6 {
  static constexpr const char* kName = "Relu6";

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return clamp(x, V(0), V(6));
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    return dy * slope_between(x, V(0), V(6), V(1));
  }
};

struct HardSigmoid {
  static constexpr const char* kName = "HardSigmoid";
  float alpha, beta;
  float kinks32[2];
  double kinks64[2];

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    if (alpha == 0) x = clamp(x, V(0), V(1));  // Zero times infinity would be NaN.
    return clamp(mul_add(V(alpha), x, V(beta)), V(0), V(1));
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    const V low = by_precision<V>(kinks32[0], kinks64[0]);
    const V high = by_precision<V>(kinks32[1], kinks64[1]);
    return dy * slope_between(x, low, high, V(alpha));
  }

  void prepare() {
    if (alpha == 0) return;
    find_kinks(kinks32);
    find_kinks(kinks64);
  }

  // The nearest x on either side of the slope. Rounding alpha x + beta would misplace them.
  template <class T>
  void find_kinks(T (&kinks)[2]) const {
    for (const int level : {0, 1}) {
      const bool is_upper = (level == 1) == (alpha > 0);
      const double a = alpha, b = double{beta} - level;
      const auto nearest = static_cast<T>(-b / a);
      const double line = ::fma(a, double{nearest}, b);
      const bool on_slope = level == 0 ? line > 0 : line < 0;
      const T outward = is_upper ? kInfinity<T> : -kInfinity<T>;
      kinks[is_upper] = on_slope ? std::nextafter(nearest, outward) : nearest;
    }
  }
};

// With the excess b = 1.5 (A - 1), which is a polynomial in |x|, 1 - 1/A is b / (1.5 + b).
struct RationalTanh {
  static constexpr const char* kName = "RationalTanh";
  static constexpr double kQuartic = 1.41645 * 8 / 27, kRise = 1.7159 * 1.5;

  template <class V>
  ORT_EXT_INLINE static V excess(V a) {
    return mul_add(a * a, polynomial(a * a, 2.0 / 3, kQuartic), a);
  }

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    const V b = excess(at_most(magnitude(x), V(1e5)));
    return with_sign_of(V(1.7159) * b / (b + V(1.5)), x);
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    // Past this, b is infinite and the slope 0; the bound keeps b's derivative finite.
    const V a = at_most(magnitude(x), by_precision<V>(1e11, 1e100));
    if constexpr (kIsCoarse<V>) {
      const V inverse = V(1) / (excess(a) + V(1.5));
      const V rise = mul_add(a, polynomial(a * a, 4 * kRise / 3, 4 * kQuartic * kRise), V(kRise));
      return dy * inverse * (rise * inverse);
    }
    const V cubic = a * a * a * V(kQuartic);  // Shared, so that its error partly cancels.
    const V rise = mul_add(cubic, V(4), mul_add(a, V(4.0 / 3), V(1)));
    const V run = mul_add(cubic, a, polynomial(a, 1.5, 1, 2.0 / 3));
    return dy * (rise / run) / run * V(kRise);
  }
};

struct RectifiedTanh {
  static constexpr const char* kName = "RectifiedTanh";

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return magnitude(positive_tanh(at_least(x, V(0))));
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    const V t = exponential(-x).value();
    const V sech = select(x <= V(0), V(0), (t + t) / mul_add(t, t, V(1)));
    return dy * sech * sech;
  }
};

struct Softplus {
  static constexpr const char* kName = "Softplus";

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return at_least(x, V(0)) + unit_log1p(exponential(-magnitude(x)).value());
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    return times_sigmoid(dy, x);
  }
};

// With w = e^x and n = w (w + 2), tanh(softplus x) is n / (n + 2). It is 1 from kLinear on.
struct Mish {
  static constexpr const char* kName = "Mish";
  static constexpr double kLinear = 21, kZero = -1500;

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    const V finite = at_least(x, V(kZero));
    const V root = exponential(finite * V(0.5)).value();
    const V w = root * root, sum = w + V(2);
    return select(x > V(kLinear), x, finite * root * (root * sum / mul_add(w, sum, V(2))));
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    const V finite = at_least(x, V(kZero));
    const V root = exponential(finite * V(0.5)).value();
    const V w = root * root, sum = w + V(2), bottom = mul_add(w, sum, V(2));
    const V top = mul_add(sum, bottom, finite * mul_add(w, V(4), V(4)));
    const V rest = root * top / (bottom * bottom);
    // The smaller factor goes first, so that the product overflows only if the result does.
    return select(x > V(kLinear), dy, dy * at_most(root, V(1)) * (rest * at_least(root, V(1))));
  }
};

struct TanhShrink {
  static constexpr const char* kName = "TanhShrink";

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return with_sign_of(positive_tanh_shortfall(magnitude(x)), x);
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    const V t = positive_tanh(magnitude(x));
    return dy * t * t;
  }
};

struct SoftShrink {
  static constexpr const char* kName = "SoftShrink";
  float lower, upper;

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    const V nearest = clamp(x, V(lower), V(upper));
    return select(x == nearest, V(0), x - nearest);  // A bound may be infinite.
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    return select((x < V(lower)) | (x > V(upper)), dy, dy * at_most(magnitude(x), V(0)));
  }
};

struct HardShrink {
  static constexpr const char* kName = "HardShrink";
  float lower, upper;

  template <class V>
  ORT_EXT_INLINE V value(V x) const {
    return select((x >= V(lower)) & (x <= V(upper)), V(0), x);
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x) const {
    return SoftShrink{lower, upper}.gradient(dy, x);
  }
};

struct Snake {
  static constexpr const char* kName = "Snake";

  // The second term is smaller than x, so its error counts in ULP of x.
  template <class V>
  ORT_EXT_INLINE V value(V x, V alpha) const {
    return x + rough_sin_squared(alpha * x) / select(alpha == V(0), V(1), alpha);
  }

  template <class V>
  ORT_EXT_INLINE V value(V x, V alpha, V scale) const {
    return mul_add(scale, sin_squared(alpha, x), x);
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x, V alpha) const {
    return dy * (sin_of_twice(alpha, x) + V(1));
  }

  template <class V>
  ORT_EXT_INLINE V gradient(V dy, V x, V alpha, V scale) const {
    return dy * mul_add(scale, alpha * sin_of_twice(alpha, x), V(1));
  }
};

// Calls function(Formula{}) for each; a back end makes two kernels from every one.
template <class Function>
void for_each_activation(Function function) {
  [&](auto... formulas) { (function(formulas), ...); }(
      Lisht{}, Selu{}, Elu{}, Relu{}, Relu6{}, HardSigmoid{}, RationalTanh{}, RectifiedTanh{},
      Softplus{}, Mish{}, TanhShrink{}, SoftShrink{}, HardShrink{}, Snake{});
}

// The formula as a function of its operator's inputs, callable with as many as it takes.
template <class Formula>
struct Value {
  Formula formula;

  template <class... Vs>
  ORT_EXT_INLINE auto operator()(Vs... inputs) const -> decltype(formula.value(inputs...)) {
    return formula.value(inputs...);
  }
};

template <class Formula>
struct Gradient {
  Formula formula;

  template <class... Vs>
  ORT_EXT_INLINE auto operator()(Vs... inputs) const -> decltype(formula.gradient(inputs...)) {
    return formula.gradient(inputs...);
  }
};
