// A row program as the device reads it: a record for each statement, and a list of their details.
#pragma once

#include "core/context.h"
#include "ops/program.h"

namespace ort_ext::cuda {

struct Step {
  // An input or an output, as each run finds it.
  void* data;
  int64_t rows;
  DType type;

  StepKind kind;
  bool is_work;  // Whether it makes a value or an output.
  int formula;
  Reduction reduction;
  double number;
  int width;
  int room;  // Where a value lies in a tile of one row. A reduction's place in a carried row.
  int column_bits;  // This many of a thread's bits choose its column, and the others its row.
  int first_detail, operands, details;
};

// A step's details are the numbers of its operands' steps, and then:
//   slice, repeat, take and einsum: the statement's numbers
//   matrix and column: its depth
struct Script final : NodeState {
  Program program;
  std::vector<Step> steps;
  std::vector<int> details;
  int room = 0;     // The elements of a tile for each of its rows.
  int carried = 0;  // The columns of all reductions.

  explicit Script(std::string_view text);
};

}  // namespace ort_ext::cuda
