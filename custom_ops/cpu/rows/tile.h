// The rows of one value in one tile.
#pragma once

#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA

// Dense layers take rows in blocks that divide this, so a tile has room for a multiple of it.
inline constexpr int kRowStep = 24;

// Rows are named one by one, so that looking them up or slicing them copies nothing. Past a tile's
// last row, up to a multiple of kRowStep, the addresses are still good to read.
template <class N>
struct Rows {
  const N** at;
  int64_t width;
  bool is_packed;  // Whether each row follows the last.
};

ORT_EXT_END_ISA
