// A row program as instructions for one tile: neighbouring steps are merged, and values that are
// never alive together share their room. It is made once for a node.
#pragma once

#include "ops/products.h"

namespace ort_ext {

// The rows of one tile. They lie in its room, among the constants, or wherever they were found.
struct TileValue {
  int64_t width;
  int64_t room = -1;  // Its first column in the tile's room, if it has any.
  int constant = -1;  // The statement of a vector or a number, which is spread to `width`.
  int part_of = -1;   // The value that a slice looks into.
  int output = -1;    // One that takes these rows as they are.
};

struct MatrixRows {
  int statement;
  int64_t first;
};

// A value, and the rows of a dense layer's matrix that it multiplies. Several are added up first.
struct DensePart {
  int value;
  std::vector<MatrixRows> matrices;
  int64_t depth;  // A wider value is multiplied in groups of so many columns.
  int take = -1;  // The statement that picks the matrix's columns, if they are not all in order.
  // Set if the value is table[ids], or table[ids] - table[minus_ids]. The table may then be
  // multiplied once, in place of each row.
  int table = -1, ids = -1, minus_ids = -1;
};

struct Instruction {
  enum class Kind {
    kRead,
    kLookup,
    kSlice,
    kConcat,
    kRepeat,
    kTake,
    kProducts,
    kElementwise,
    kDense,  // The sum of its parts' products, to which each operand is then added or multiplied.
    kLayerNorm,
    kBatchNorm,
    kSum,  // Of its operand, or of the product of two.
    kMax,
    kSoftmax,  // Over each segment, as far as it has come.
    kWrite,
    kReduce,  // A second operand weights the first. A part multiplies the totals.
  };

  Kind kind;
  int statement;
  int result = -1;
  std::vector<int> operands = {};
  int64_t repeat = 1;  // For how many columns each of the last operand's stands.
  int formula = -1;
  bool adds_first = false;  // Whether the formula takes the sum of the two operands.
  std::vector<int> parts = {};
  int products = -1;  // Its factors are constants, or name a place among the operands.
  std::vector<bool> multiplies = {};  // For a dense layer's operands, up to the last that does.
  // Whether products, or the operand of a reduction, have one row for each run of a segment.
  bool by_run = false;
  bool clamps = false;  // Whether a Relu follows a dense layer.
  // Room that lasts from one tile to the next, for a segment that goes on; in elements.
  int64_t carried = -1;
  int spare = -1;  // A value that only lends its room.
  int bias = -1;   // A constant that a reduction's part adds to each row.
  // The only parts that need the result, if no other instruction does.
  std::vector<int> only_for = {};
};

struct Schedule {
  std::vector<TileValue> values;
  std::vector<DensePart> parts;
  std::vector<Products> products;
  std::vector<Instruction> instructions;
  int64_t room_width = 0, carried_size = 0;
};

// `lanes` is a vector's width. With `copies_inputs`, rows that are read get room, to be widened in.
Schedule make_schedule(const Program& program, int lanes, bool copies_inputs);

}  // namespace ort_ext
