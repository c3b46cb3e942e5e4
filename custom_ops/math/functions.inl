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

template <class V, class... Rest>
ORT_EXT_INLINE V sum_of_pairs(V x, double first, double second, Rest... rest) {
  const V pair = mul_add(x, V(second), V(first));
  if constexpr (sizeof...(rest) == 0) {
    return pair;
  } else if constexpr (sizeof...(rest) == 1) {
    return mul_add(V(rest...), x * x, pair);
  } else {
    return mul_add(sum_of_pairs(x, rest...), x * x, pair);
  }
}

// polynomial() in half as many dependent steps, at no more cost to a caller that needs x^2 anyway.
template <class V, class... Rest>
ORT_EXT_INLINE V paired_polynomial(V x, double first, Rest... rest) {
  return mul_add(sum_of_pairs(x, rest...), x, V(first));
}

// Adding this rounds a small number to a whole one, and leaves that in the sum's lowest bits.
template <class V>
ORT_EXT_INLINE V rounder(int offset = 0) {
  return V(kIsFloat32<V> ? 0x1.8p23 + offset : 0x1.8p52 + offset);
}

inline constexpr double kLn2 = 0.69314718055994531, kPi = 3.1415926535897932;

// x is within ln(2) / 2 of n ln 2, so that e^x is 2^n times the exponential of a small rest.
template <class V>
struct Doublings {
  V n, power;

  // `power` is 2^(n + shift). That exponent must be normal, or the one below, which gives 0.
  ORT_EXT_INLINE explicit Doublings(V x, int shift = 0) {
    const V bias = rounder<V>((kIsFloat32<V> ? 127 : 1023) + shift);
    const V biased = mul_add(x, V(1 / kLn2), bias);
    n = biased - bias;
    power = low_bits_as_exponent(biased);
  }

  // Within an ULP of x, which will do where the result flattens as x grows.
  ORT_EXT_INLINE V rough_rest(V x) const { return mul_add(n, V(-kLn2), x); }

  ORT_EXT_INLINE V rest(V x) const {
    if constexpr (kIsCoarse<V>) return rough_rest(x);
    const V most = mul_add(n, by_precision<V>(-0x1.62e4p-1, -0x1.62e42fefa4p-1), x);
    return mul_add(n, by_precision<V>(-0x1.7f7d1cp-20, 0x1.8432a1b0e2634p-43), most);
  }
};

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
  const Doublings<V> doublings(x);
  const V r = doublings.rest(x);
  const V tail = kIsCoarse<V>    ? polynomial(r, 0.4999937, 0.1675035, 0.04187582)
                 : kIsFloat32<V> ? paired_polynomial(r, 0.500000005, 0.166665409, 0.0416663524,
                                                     8.36678525e-3, 1.39411491e-3)
                                 : paired_polynomial(r, 0.50000000000000056, 0.16666666666666677,
                                                     0.041666666666572861, 8.3333333333213963e-3,
                                                     1.3888888932586685e-3, 1.9841269886663506e-4,
                                                     2.4801504223004425e-5, 2.7557243707826014e-6,
                                                     2.7626408708679166e-7, 2.5109201561256305e-8);
  return {doublings.power, mul_add(r * r, tail, r)};
}

// c - 2, where c = r coth(r / 2) and |r| <= ln(2) / 2. As (c + r) / (c - r), e^r takes half the
// terms of a polynomial, and no extra division in a formula that has one anyway.
template <class V>
ORT_EXT_INLINE V coth_excess(V r) {
  const V q = r * r;
  return q * (kIsCoarse<V> ? polynomial(q, 0.1663891)
              : kIsFloat32<V>
                  ? polynomial(q, 0.16666625, -2.76668565e-3)
                  : polynomial(q, 0.166666666666666, -2.7777777777000696e-3, 6.6137563180495313e-5,
                               -1.6533899041141751e-6, 4.1380324697917416e-8));
}

// From here on, 1 - tanh(a) is lost in rounding even when multiplied by a.
inline constexpr double kTanhSaturates = 22;

// tanh(a) = top / bottom and 1 - tanh(a) = gap / bottom, for a in [0, kTanhSaturates].
template <class V>
struct TanhFraction {
  V growth, r, excess;  // 2a = n ln 2 + r, and growth = (2^n - 1) / 2.

  ORT_EXT_INLINE explicit TanhFraction(V a) {
    const Doublings<V> doublings(a + a, -1);
    growth = doublings.power - V(0.5);
    r = doublings.rough_rest(a + a);
    excess = coth_excess(r);
  }

  ORT_EXT_INLINE V c() const { return excess + V(2); }
  ORT_EXT_INLINE V top() const { return mul_add(growth, c() + r, r); }
  ORT_EXT_INLINE V gap() const { return c() - r; }
  ORT_EXT_INLINE V bottom() const { return mul_add(growth, c() + r, c()); }

  // Adding the whole numbers last saves a ULP.
  ORT_EXT_INLINE V value() const {
    if constexpr (kIsCoarse<V>) return top() / bottom();
    const V small = excess + r, whole = growth + growth;
    return (mul_add(growth, small, r) + whole) / (mul_add(growth, small, excess) + (whole + V(2)));
  }
};

// tanh(a) for a >= 0.
template <class V>
ORT_EXT_INLINE V positive_tanh(V a) {
  return TanhFraction<V>(at_most(a, V(kTanhSaturates))).value();
}

// a - tanh(a) for a >= 0, by subtracting TanhFraction from a term by term. Where the terms would
// cancel, a is not reduced, which leaves only the polynomial's. Everything is times 6, so that its
// first coefficient is exact.
template <class V>
ORT_EXT_INLINE V positive_tanh_shortfall(V unbounded) {
  const V a = at_most(unbounded, V(kTanhSaturates));
  const Doublings<V> doublings(select(a < V(1.03), V(0), a + a), -1);
  const V r = doublings.rough_rest(a + a), q = r * r;
  const V tail =
      kIsCoarse<V> ? polynomial(q, -0.01659946, 3.442006e-4)
      : kIsFloat32<V>
          ? paired_polynomial(q, -0.0166665534, 3.96565093e-4, -9.73154315e-6, 1.94675932e-7)
          : paired_polynomial(q, -0.016666666666666523, 3.9682539682376214e-4,
                              -9.9206349141587018e-6, 2.5052107109518339e-7, -6.3410136658204569e-9,
                              1.6058019732641373e-10, -4.0629607303333749e-12,
                              1.0166110403014817e-13, -2.3535397760819314e-15,
                              3.752133771526248e-17);
  const V excess = mul_add(q * q, tail, q), c = excess + V(12);
  const V grown = (doublings.power - V(0.5)) * mul_add(r, V(6), c);
  const V top = mul_add(grown, a - V(1), mul_add(doublings.n, V(6 * kLn2), a * excess));
  return top / (grown + c) + (unbounded - a);
}

// factor / (1 + e^-x), which may be a normal number although e^x is not.
template <class V>
ORT_EXT_INLINE V times_sigmoid(V factor, V x) {
  const V lowest = by_precision<V>(-87, -708);
  if (any(x < lowest)) [[unlikely]] {
    factor = factor * exponential(at_most(x - lowest, V(0))).value();
    x = at_least(x, lowest);
  }
  x = at_most(x, V(2 * kTanhSaturates));
  const Doublings<V> doublings(x);
  const V r = doublings.rest(x), c = coth_excess(r) + V(2);
  const V top = doublings.power * (c + r);
  return factor * (top / (top + (c - r)));
}

// ln(1 + x) for x in [0, 1], as 2 atanh(u / 2).
template <class V>
ORT_EXT_INLINE V unit_log1p(V x) {
  const V u = x / mul_add(x, V(0.5), V(1));
  const V q = u * u;
  const V tail =
      kIsCoarse<V> ? polynomial(q, 0.08311244, 0.01403814)
      : kIsFloat32<V>
          ? polynomial(q, 0.0833330131, 0.0125068096, 2.18735729e-3, 5.47414835e-4)
          : polynomial(q, 0.083333333333332873, 0.012500000000049373, 2.2321428552995284e-3,
                       4.3402781187738913e-4, 8.8778047106980329e-5, 1.8782417418014102e-5,
                       4.0591520467694373e-6, 9.2358351886912278e-7, 1.5911890811202421e-7,
                       8.1129422794270312e-8);
  return mul_add(u * q, tail, u);
}

// sin(z)^2, within a few ULP of z rather than of itself, so that it needs no exact reduction. It is
// in [0, 1] whatever z is, even NaN.
template <class V>
ORT_EXT_INLINE V rough_sin_squared(V z) {
  const V turns = mul_add(z, V(1 / kPi), rounder<V>()) - rounder<V>();
  const V r = mul_add(turns, V(-kPi), z), q = at_most(V(2.4675), r * r);
  const V tail = kIsCoarse<V>    ? polynomial(q, -0.3328685, 0.04345756, -2.529086e-3)
                 : kIsFloat32<V> ? paired_polynomial(q, -0.333333, 0.0444428898, -3.17206214e-3,
                                                     1.39195191e-4, -3.60654722e-6)
                                 : paired_polynomial(q, -0.33333333333332945, 0.044444444444395824,
                                                     -3.1746031743751387e-3, 1.4109347387685681e-4,
                                                     -4.2755590576318927e-6, 9.3967676794180797e-8,
                                                     -1.5657745123580661e-9, 2.0351330133992316e-11,
                                                     -1.9289972244512277e-13);
  return mul_add(q * q, tail, q);
}

// z = rest + k pi/2, with |rest| <= pi/4.
template <class V>
struct QuarterTurns {
  V rounded;  // k is in its lowest bits.
  V rest;

  // pi/2 is taken in four parts; k times any of the first three is exact if in_range(z).
  ORT_EXT_INLINE explicit QuarterTurns(V z)
      : rounded(mul_add(z, V(2 / kPi), rounder<V>())), rest(z) {
    const V k = rounded - rounder<V>();
    rest = mul_add(k, by_precision<V>(-0x1.92p0, -0x1.921fb544p0), rest);
    rest = mul_add(k, by_precision<V>(-0x1.fb4p-12, -0x1.0b4611a6p-34), rest);
    rest = mul_add(k, by_precision<V>(-0x1.444p-24, -0x1.3198a2ep-69), rest);
    rest = mul_add(k, by_precision<V>(-0x1.68c234p-39, -0x1.b839a252049c1p-104), rest);
  }

  ORT_EXT_INLINE auto is_odd() const { return lowest_bit_is_set(rounded); }
  ORT_EXT_INLINE static auto in_range(V z) { return magnitude(z) <= by_precision<V>(12e3, 16e5); }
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

// Replaces `result` by function(rate x) where that angle is out of range. 0 times infinity is 0.
template <class V, class Function>
ORT_EXT_INLINE V with_large_angles(V result, V rate, V x, Function function) {
  const auto in_range = QuarterTurns<V>::in_range(rate * x);
  if (all(in_range)) [[likely]]
    return result;
  const V angle = rate * select(rate == V(0), clamp(x, V(-1), V(1)), x);
  return select(in_range, result, map_lanes(select(in_range, V(0), angle), function));
}

// sin(rate x)^2 for any angle, within 3 ULP. It is 0 at infinity, so that a term beside it decides.
template <class V>
ORT_EXT_INLINE V sin_squared(V rate, V x) {
  const QuarterTurns<V> turns(rate * x);
  const V q = turns.rest * turns.rest;
  const V tail =
      kIsCoarse<V> ? polynomial(q, -0.332821, 0.04177265)
      : kIsFloat32<V>
          ? paired_polynomial(q, -0.33333329, 0.0444437668, -3.17131191e-3, 1.34755107e-4)
          : paired_polynomial(q, -0.33333333333333139, 0.04444444444436549, -3.1746031735108339e-3,
                              1.4109346724149099e-4, -4.2755345061575367e-6, 9.3919204585098384e-8,
                              -1.5165633538754625e-9);
  const V even = mul_add(q * q, tail, q);
  return with_large_angles(select(turns.is_odd(), V(1) - even, even), rate, x, LargeSinSquared{});
}

// sin(2 rate x) for any angle, within 3 ULP.
template <class V>
ORT_EXT_INLINE V sin_of_twice(V rate, V x) {
  const QuarterTurns<V> turns(rate * x);
  const V r = turns.rest, q = r * r;
  const V tail =
      kIsCoarse<V> ? polynomial(q, -1.333273, 0.2660812, -0.02376106)
      : kIsFloat32<V>
          ? polynomial(q, -1.33333281, 0.26665858, -0.0253575242, 1.33515333e-3)
          : polynomial(q, -1.3333333333333333, 0.26666666666666256, -0.025396825396752414,
                       1.4109347436398044e-3, -5.1306714976306058e-5, 1.3155485287869318e-6,
                       -2.5044735802885631e-8, 3.5674042249234022e-10);
  const V even = r * mul_add(q, tail, V(2));
  return with_large_angles(select(turns.is_odd(), -even, even), rate, x, LargeSinOfTwice{});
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
