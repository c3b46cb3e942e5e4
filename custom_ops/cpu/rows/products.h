// Sums of products on a tile: a strip's totals stay in registers until all its terms are in.
#pragma once

#include <vector>

#include "cpu/rows/runs.h"
#include "ops/products.h"

ORT_EXT_BEGIN_ISA

// Products, with their constants laid out strip by strip and their zeros left out.
template <class N>
struct PackedProducts {
  struct Term {
    // A factor's place among the operands, or -1 among the constants, and its first element there.
    int32_t operands[ProductTerm::kMostFactors], offsets[ProductTerm::kMostFactors];
    int32_t form;  // A bit for each factor that is a strip and not a number, below a leading 1.
  };

  int64_t strip;
  std::vector<Term> terms;
  std::vector<size_t> ends;
  std::vector<N> constants;

  // With `runs`, it writes the sum of each run's rows.
  void run(std::span<const Rows<N>> operands, const Runs* runs, int rows, N* out,
           Prefetches& ahead) const;
};

ORT_EXT_END_ISA
