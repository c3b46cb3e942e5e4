// Numbers as integers that atomics can add or compare, with the same result in any order.
#pragma once

#include "cuda/numbers.cuh"

namespace ort_ext::cuda {

// A float as a whole part and a fraction, each small enough that no sum of messages overflows.
class FixedPoint {
 public:
  struct Parts {
    int64_t whole, fraction;
    bool exact;
  };

  // Each part is below 2^bits, for floats up to 2^kHeadroom times `largest`.
  ORT_EXT_DEVICE FixedPoint(int bits, float largest) : limit_(power_of_two(bits)) {
    constexpr int kHeadroom = 6, kLowestTop = -60;
    const int top =
        at_least((scalar::same_bits<int>(largest) >> 23) - 126 + kHeadroom, +kLowestTop);
    scale_ = power_of_two(bits - top);
  }

  ORT_EXT_DEVICE Parts split(float x) const {
    const float scaled = x * scale_, whole = ::truncf(scaled);
    if (!(magnitude(scaled) < limit_) || (scaled == 0 && x != 0)) return {0, 0, false};
    if (scaled == whole) return {static_cast<int64_t>(whole), 0, true};
    const float fraction = (scaled - whole) * limit_;
    return {static_cast<int64_t>(whole), static_cast<int64_t>(fraction),
            fraction == ::truncf(fraction)};
  }

  ORT_EXT_DEVICE float join(int64_t whole, int64_t fraction) const {
    const double scaled = static_cast<double>(whole) + static_cast<double>(fraction) * (1 / limit_);
    return static_cast<float>(scaled * (1 / scale_));
  }

 private:
  ORT_EXT_DEVICE static float power_of_two(int exponent) {
    return scalar::same_bits<float>((exponent + 127) << 23);
  }

  float limit_, scale_;
};

// The further a number is toward the extreme that is sought, the higher its rank. A NaN's is the
// highest, and no float's is 0.
template <class Number>
struct Ranking {
  static constexpr unsigned kSign = 1u << 31;
  bool seeks_minimum;

  ORT_EXT_DEVICE unsigned rank(Number x) const {
    unsigned bits = scalar::same_bits<unsigned>(x);
    if constexpr (!kIsInteger<Number>) {
      if (is_nan(x)) return ~0u;
      if (bits & kSign) bits ^= ~kSign;
    }
    return bits ^ (seeks_minimum ? ~kSign : kSign);
  }

  ORT_EXT_DEVICE Number number(uint64_t rank) const {
    unsigned bits = static_cast<unsigned>(rank) ^ (seeks_minimum ? ~kSign : kSign);
    if (!kIsInteger<Number> && bits & kSign) bits ^= ~kSign;
    return scalar::same_bits<Number>(bits);
  }
};

}  // namespace ort_ext::cuda
