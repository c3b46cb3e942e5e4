// The steps that work within the rows of a tile. Each writes packed rows to `out`.
#pragma once

#include <span>

#include "cpu/rows/tile.h"
#include "ops/schedule.h"

ORT_EXT_BEGIN_ISA

template <class N>
struct RowSteps {
  using Operands = std::span<const Rows<N>>;

  // `out` may be an operand's.
  static void elementwise(const Instruction& instruction, float alpha, Operands operands, int rows,
                          N* out, Prefetches& ahead);

  static void concat(Operands operands, int rows, N* out);
  static void take(Rows<N> x, const Statement& take, int rows, N* out);
  static void repeat(Rows<N> x, int64_t times, int rows, N* out);

  // The sums of every `size` columns of one operand, or of the product of two.
  static void sum(Operands operands, int64_t size, int rows, N* out, Prefetches& ahead);

  static void max(Rows<N> x, int64_t size, int rows, N* out);

  // The operands are x, the scale and the bias, and for a batch also its mean and variance.
  static void layer_norm(Operands operands, N epsilon, int rows, N* out, Prefetches& ahead);
  static void batch_norm(Operands operands, N epsilon, int rows, N* out);
};

ORT_EXT_END_ISA
