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
  return tensor.size() / statement.width;
}

// The ids that a statement gives, one for each row or one for all.
struct IdColumn {
  IndexArray ids;
  int64_t count = 0, stride = 1;

  IdColumn() = default;
  IdColumn(const Statement& statement, const Tensor& tensor)
      : ids(tensor.indices()), count(tensor.size()) {
    if (statement.kind() != StepKind::kColumn) return;
    stride = statement.depth, count /= stride;
    if (count > 0) ids.data = ids.address_of(static_cast<int64_t>(statement.numbers[0]));
  }

  ORT_EXT_HOST_DEVICE explicit operator bool() const { return !!ids; }
  ORT_EXT_HOST_DEVICE int64_t operator[](int64_t row) const { return ids[row * stride]; }
};

RowPlan plan_row_program(const Context& context, const Program& program);

// Kernels only notice that some id is bad. This finds the first, in host memory, and throws.
[[noreturn]] void fail_on_bad_id(std::span<const Tensor> inputs, const Program& program,
                                 const RowPlan& plan);

}  // namespace ort_ext
