// The text of a row program, read and checked. docs/row-programs.md defines the language.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"
#include "math/reduction.h"

namespace ort_ext {

inline constexpr int64_t kMaxProgramBytes = 256 << 10;
inline constexpr int kMaxStatements = 4096;
inline constexpr int64_t kMaxRowWidth = 1 << 20;
// Of all the values of a program together, which bounds the memory of a tile.
inline constexpr int64_t kMaxTotalWidth = 16 << 20;
// The products in a row of one einsum, and the columns of a vector, which may be its operand.
inline constexpr int64_t kMaxEinsumSize = 16 << 20;
// Of all einsums together, each for a whole last axis where the kernel can take that at once.
inline constexpr int64_t kMaxEinsumTerms = 1 << 20;
inline constexpr size_t kMaxColumnRuns = 1024;

enum class StepKind {
  // Each of these takes the node's next input, but for input 1. That is the count, which a GPU's
  // kernel needs in host memory.
  kRows,
  kTable,
  kIds,
  kIdRows,
  kCount,
  kVector,
  kMatrix,
  kTransposedMatrix,

  kNumber,
  kColumn,
  kGroup,
  kUnsignedGroup,
  kLookup,
  kSlice,
  kConcat,
  kRepeat,
  kTake,
  kEinsum,
  kElementwise,
  kDense,
  kLayerNorm,
  kBatchNorm,
  kSum,
  kMax,

  // Each of these makes the node's next output.
  kWrite,
  kReduce,
  kSoftmaxSum,
};

struct StepInfo {
  std::string_view name;
  StepKind kind;
  // A letter for each: a value, or a table, ids, rows of ids ('r'), count, matrix, vector ('u') or
  // group. A last '+' allows more values.
  std::string_view operands;
  std::vector<std::string_view> numbers = {};  // The names of those that follow the operands.
  int formula = -1;                            // An element-wise step's place in math/steps.inl.
  Reduction reduction = Reduction::kSum;
  bool can_follow_add = false;

  bool takes_input() const { return kind < StepKind::kNumber; }
  bool makes_output() const { return kind >= StepKind::kWrite; }
};

const std::vector<StepInfo>& program_steps();

// Some of the columns of a take.
struct ColumnRun {
  int64_t first, count, stride;
};

struct Statement {
  std::string name;  // Empty for an output.
  const StepInfo* step;
  std::vector<int> operands = {};  // Earlier statements.
  std::vector<double> numbers = {};
  std::vector<ColumnRun> runs = {};
  int64_t width = 0;  // Of a value's or a table's rows, or of the product with a matrix.
  int64_t depth = 0;  // The width that a matrix takes, or that of the ids around a column.
  int port = -1;      // Its place among the node's inputs or outputs; for a column, its operand's.

  StepKind kind() const { return step->kind; }
  bool takes_ids() const { return kind() == StepKind::kIds || kind() == StepKind::kIdRows; }
  bool takes_integers() const { return takes_ids() || kind() == StepKind::kCount; }
  bool has_a_row_each() const { return takes_ids() || kind() == StepKind::kRows; }
  // The table that a reduction starts from, or -1.
  int base() const { return kind() == StepKind::kReduce && operands.size() > 2 ? operands[2] : -1; }
};

struct Program {
  std::vector<Statement> statements;
  std::vector<int> inputs, outputs;  // Statements.
  int group = -1;

  const Statement& operand(const Statement& of, size_t i) const {
    return statements[of.operands[i]];
  }
};

// The summed axes come first, and then those of the result, in order.
struct EinsumAxis {
  int64_t size;
  int64_t strides[3];  // In each operand and in the result; 0 in one that lacks it.
};
std::vector<EinsumAxis> einsum_axes(const Statement& einsum);

// The width of an operand, or with 2 of the result. By default, the number of products.
int64_t einsum_size(const Statement& einsum, int side = -1);

// The size of its last axis, if that is also the last of each operand that has it and is no
// constant. Otherwise it is 1.
int64_t einsum_strip(const Program& program, const Statement& einsum);

// Gives the statement's numbers, four for each axis.
std::vector<double> read_subscripts(std::span<const std::string_view, 3> texts);

// Throws an error that names the line.
Program parse_program(std::string_view text);

}  // namespace ort_ext
