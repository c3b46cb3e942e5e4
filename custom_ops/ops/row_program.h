// RowProgram: runs a short program over rows, a tile at a time, so that only its outputs are
// stored.
#pragma once

#include "ops/program.h"
#include "ops/segments.h"

namespace ort_ext {

Schema row_program_schema();

// One run, with every input's type and shape checked against the program.
struct RowPlan {
  int64_t rows;
  SegmentPlan grouping;  // The rows as messages, if the program has a group.

  Shape output_shape(const Statement& output) const {
    return {output.kind() == StepKind::kWrite ? rows : grouping.segments.count, output.width};
  }
};

// All of a tensor's leading axes count rows, so a batch needs no reshaping.
inline int64_t rows_of(const Statement& statement, const Tensor& tensor) {
  return statement.kind() == StepKind::kIds ? tensor.size() : tensor.size() / statement.width;
}

RowPlan plan_row_program(const Context& context, const Program& program);

// Kernels only notice that some id is bad. This finds the first and throws.
[[noreturn]] void fail_on_bad_id(const Context& context, const Program& program,
                                 const RowPlan& plan);

}  // namespace ort_ext
