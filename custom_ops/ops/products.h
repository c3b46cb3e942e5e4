// A value of a row program as a sum of products, strip by strip. A strip is some neighbouring
// columns. Each factor is a strip of another value or one of its numbers, wherever that lies, so
// that slicing, joining and broadcasting copy nothing.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "ops/program.h"

namespace ort_ext {

// The columns offset, offset + stride and so on of a statement. Only a constant's stride may be
// another than 0 or 1.
struct Factor {
  int statement;
  int64_t offset, stride;
  int operand = -1;  // The scheduler's name for it, unless it is a constant.
};

// The factors are multiplied in order.
struct ProductTerm {
  static constexpr int kMostFactors = 3;

  std::array<Factor, kMostFactors> factors;
  int count;
  bool skips_zeros = false;  // Whether it may be left out where a constant factor is 0.
};

struct Products {
  int64_t strip;
  std::vector<ProductTerm> terms;
  std::vector<size_t> ends;  // Of each strip's terms.
};

// Always works for an einsum; for an Add or a Mul, only where it saves a pass. It takes in those
// statements that have no other reader, as `is_inner` tells.
std::optional<Products> as_products(const Program& program, int index, int lanes,
                                    const std::function<bool(int)>& is_inner);

}  // namespace ort_ext
