// Elementary functions, each limited to the range that the formulas need, which is what makes them
// fast. NaN propagates through all. tools/fit_polynomials.py gives the coefficients.

template <class V>
ORT_EXT_INLINE auto is_nan(V x) {
  return either_is_nan(x, x);
}

template <class V>
ORT_EXT_INLINE V clamp(V x, V lowest, V highest) {
  return at_most(at_least(x, lowest), highest);
}

template <class V>
ORT_EXT_INLINE V by_precision(double float32, double float64) {
  return V(kIsFloat32<V> ? float32 : float64);
}

// Lowest degree first.
template <class V, class... Rest>
ORT_EXT_INLINE V polynomial(V x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return V(first);
  } else {
    return mul_add(polynomial(x, rest...), x, V(first));
  }
}

// Adding this rounds a small number to a whole one, and leaves that in the sum's lowest bits.
template <class V>
ORT_EXT_INLINE V rounder(int offset = 0) {
  return V(kIsFloat32<V> ? 0x1.8p23 + offset : 0x1.8p52 + offset);
}

// e^x = power * (1 + excess), from which e^x and e^x - 1 each take one step. Within 1.5 ULP.
template <class V>
struct Exponential {
  V power, excess;

  ORT_EXT_INLINE V value() const { return mul_add(power, excess, power); }
  ORT_EXT_INLINE V minus_one() const { return mul_add(power, excess, power - V(1)); }
};

// For x up to 80. Results below the normal range may be 0, and e^-inf is.
template <class V>
ORT_EXT_INLINE Exponential<V> exponential(V x) {
  x = at_least(x, by_precision<V>(-88, -709));  // Here the power's exponent field is 0.
  const V bias = rounder<V>(kIsFloat32<V> ? 127 : 1023);
  const V biased = mul_add(x, V(1.4426950408889634), bias);
  const V n = biased - bias;
  V r = mul_add(n, by_precision<V>(-0x1.62e4p-1, -0x1.62e42fefa4p-1), x);
  r = mul_add(n, by_precision<V>(-0x1.7f7d1cp-20, 0x1.8432a1b0e2634p-43), r);
  const V tail =
      kIsFloat32<V>
          ? polynomial(r, 0.5, 0.166665769, 0.0416665545, 8.36319488e-3, 1.39262034e-3)
          : polynomial(r, 0.5000000000000001, 0.16666666666666667, 0.041666666666624038,
                       8.3333333333300549e-3, 1.3888888917258758e-3, 1.9841269863088254e-4,
                       2.4801521225986432e-5, 2.7557268406190795e-6, 2.7620121717381935e-7,
                       2.5100411082014901e-8);
  return {low_bits_as_exponent(biased), mul_add(r * r, tail, r)};
}

// By adding, since the multipliers are the busiest units.
template <class V>
ORT_EXT_INLINE V minus_twice(V x) {
  return -x - x;
}

// tanh(a) for a >= 0.
template <class V>
ORT_EXT_INLINE V positive_tanh(V a) {
  const V e = exponential(minus_twice(a)).minus_one();
  return e / (V(-2) - e);
}

// ln(1 + x) for x in [0, 1], as 2 atanh(u / 2).
template <class V>
ORT_EXT_INLINE V unit_log1p(V x) {
  const V u = x / mul_add(x, V(0.5), V(1));
  const V q = u * u;
  const V tail =
      kIsFloat32<V>
          ? polynomial(q, 0.0833333342, 0.0124999082, 2.23377797e-3, 4.23956559e-4, 1.13400045e-4)
          : polynomial(q, 0.083333333333333323, 0.012500000000004557, 2.2321428568053717e-3,
                       4.3402778744976295e-4, 8.8778268731117472e-5, 1.8781213458201444e-5,
                       4.0631543608566089e-6, 9.1560919262624454e-7, 1.6786076519288395e-7,
                       7.7076175746648463e-8);
  return mul_add(u * q, tail, u);
}

// x - tanh(x) for x in [-1, 1], where subtracting would cancel.
template <class V>
ORT_EXT_INLINE V unit_tanh_shortfall(V x) {
  const V q = x * x;
  const V tail =
      kIsFloat32<V>
          ? polynomial(q, 0.333333332, -0.133333107, 0.0539634148, -0.0218295488, 8.69784759e-3,
                       -3.20680339e-3, 9.23500846e-4, -1.42793188e-4)
          : polynomial(q, 0.33333333333333333, -0.1333333333333309, 0.053968253968046376,
                       -0.02186948852912909, 8.8632354045782825e-3, -3.5921266793663412e-3,
                       1.4558246920964942e-3, -5.8997929463000517e-4, 2.3895705228738225e-4,
                       -9.6462777433131814e-5, 3.8389607893147333e-5, -1.4606131676715378e-5,
                       4.9877603175203467e-6, -1.3791814499083342e-6, 2.6330772232959335e-7,
                       -2.5155023659382106e-8);
  return x * q * tail;
}

// z = rest + k pi/2, with |rest| <= pi/4.
template <class V>
struct QuarterTurns {
  V rounded;  // k is in its lowest bits.
  V rest;

  // pi/2 is taken in four parts; k times any of the first three is exact unless too_large(z).
  ORT_EXT_INLINE explicit QuarterTurns(V z)
      : rounded(mul_add(z, V(0.63661977236758134), rounder<V>())), rest(z) {
    const V k = rounded - rounder<V>();
    rest = mul_add(k, by_precision<V>(-0x1.92p0, -0x1.921fb544p0), rest);
    rest = mul_add(k, by_precision<V>(-0x1.fb4p-12, -0x1.0b4611a6p-34), rest);
    rest = mul_add(k, by_precision<V>(-0x1.444p-24, -0x1.3198a2ep-69), rest);
    rest = mul_add(k, by_precision<V>(-0x1.68c234p-39, -0x1.b839a252049c1p-104), rest);
  }

  ORT_EXT_INLINE auto is_odd() const { return lowest_bit_is_set(rounded); }
  ORT_EXT_INLINE static auto too_large(V z) { return magnitude(z) > by_precision<V>(12e3, 16e5); }
};

struct LargeSinSquared {
  template <class T>
  ORT_EXT_HOST_DEVICE T operator()(T z) const {
    if (magnitude(z) == kInfinity<T>) return 0;
    const double sine = ::sin(static_cast<double>(z));
    return static_cast<T>(sine * sine);
  }
};

struct LargeSinOfTwice {
  template <class T>
  ORT_EXT_HOST_DEVICE T operator()(T z) const {
    const auto angle = static_cast<double>(z);  // Doubling it could overflow.
    return static_cast<T>(2 * ::sin(angle) * ::cos(angle));
  }
};

// sin(z)^2 for any z, within 3 ULP. It is 0 at infinity, so that a term beside it decides.
template <class V>
ORT_EXT_INLINE V sin_squared(V z) {
  const QuarterTurns<V> turns(z);
  const V q = turns.rest * turns.rest;
  const V tail =
      kIsFloat32<V>
          ? polynomial(q, -0.333333329, 0.0444441964, -3.17259848e-3, 1.35889912e-4)
          : polynomial(q, -0.33333333333333333, 0.044444444444444415, -3.1746031746021916e-3,
                       1.410934744141184e-4, -4.2755597506543292e-6, 9.3968070761743491e-8,
                       -1.5656097181472645e-9, 1.9944726836620388e-11);
  const V even = mul_add(q * q, tail, q);
  const V result = select(turns.is_odd(), V(1) - even, even);
  const auto large = QuarterTurns<V>::too_large(z);
  if (any(large)) [[unlikely]]
    return select(large, map_lanes(z, LargeSinSquared{}), result);
  return result;
}

// sin(2z) for any z, within 3 ULP.
template <class V>
ORT_EXT_INLINE V sin_of_twice(V z) {
  const QuarterTurns<V> turns(z);
  const V r = turns.rest, q = r * r;
  const V tail =
      kIsFloat32<V>
          ? polynomial(q, -1.33333333, 0.266666648, -0.0253965872, 1.40985614e-3, -4.93062603e-5)
          : polynomial(q, -1.3333333333333333, 0.26666666666666609, -0.025396825396805778,
                       1.4109347440148182e-3, -5.1306716367397864e-5, 1.315551338115376e-6,
                       -2.5047655730313314e-8, 3.579631262889295e-10);
  const V even = mul_add(r * q, tail, r + r);
  const V result = select(turns.is_odd(), -even, even);
  const auto large = QuarterTurns<V>::too_large(z);
  if (any(large)) [[unlikely]]
    return select(large, map_lanes(z, LargeSinOfTwice{}), result);
  return result;
}

// Kahan's sum: its error does not grow with the number of terms, which must be finite.
template <class V>
struct CompensatedSum {
  V total, error;

  ORT_EXT_INLINE CompensatedSum() : total(0), error(0) {}

  ORT_EXT_INLINE void operator+=(V term) {
    const V corrected = term - error, next = total + corrected;
    error = (next - total) - corrected;
    total = next;
  }
};
