// Dense layers on a tile: a block of results stays in registers until all its terms are in.
#pragma once

#include <span>

#include "core/tensor.h"
#include "cpu/rows/tile.h"

ORT_EXT_BEGIN_ISA

// A packed matrix is a row of panels, each this many columns wide but the last, which is padded to
// whole vectors. With 32 registers a block is four vectors wide, and with 16 two.
template <class N>
inline constexpr int kPanelColumns = VectorOf<N>::kLanes * (HWY_REGISTERS >= 32 ? 4 : 2);

template <class N>
int64_t packed_size(int64_t depth, int64_t width) {
  return depth * round_up(width, VectorOf<N>::kLanes);
}

// `to` starts as zeros. element(row, column) gives the matrix.
template <class N, class Element>
void pack_matrix(int64_t depth, int64_t width, Element element, N* to) {
  for (int64_t first = 0; first < width; first += kPanelColumns<N>) {
    const int64_t columns = std::min<int64_t>(kPanelColumns<N>, width - first);
    for (int64_t row = 0; row < depth; ++row, to += packed_size<N>(1, columns)) {
      for (int64_t column = 0; column < columns; ++column)
        to[column] = element(row, first + column);
    }
  }
}

enum class OperandUse { kAdd, kSubtract, kMultiply, kMultiplyByNumber };

template <class N>
struct Layer {
  struct Product {
    const N* const* rows;
    int64_t depth;
    const N* matrix;
  };
  // These follow the products, in order.
  struct Operand {
    const N* const* rows;
    OperandUse use;
  };

  std::span<const Product> products;
  std::span<const Operand> operands;
  int64_t width;
  bool clamps;
  // Each row is so many groups of columns, of which this is one. It then has no operands.
  int64_t groups = 1, group = 0;
};

// Writes packed rows to `out`, which has room for `rows` rounded up to kRowStep.
template <class N>
void run_layer(const Layer<N>& layer, int rows, N* out, Prefetches& ahead);

ORT_EXT_END_ISA
