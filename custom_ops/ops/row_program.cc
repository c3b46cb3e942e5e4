#include "ops/row_program.h"

namespace ort_ext {
namespace {

using enum StepKind;

// The fewest axes, from one on, after which the rest make a row of `width`; 0 if no number does.
size_t leading_axes(const Shape& shape, int64_t width) {
  size_t found = 0;
  for (size_t axes = shape.size(); axes > 0; --axes) {
    if (width == 1) found = axes;
    if (shape[axes - 1] <= 0 || width % shape[axes - 1] != 0) break;
    width /= shape[axes - 1];
  }
  return found;
}

StaticShapes infer_shapes(std::span<const StaticInput> inputs, const Attributes& attributes) {
  const Program program = parse_program(attributes.text("program"));
  const auto is_missing = [&](int index) {
    return program.statements[index].port >= std::ssize(inputs);
  };
  if (std::ranges::any_of(program.inputs, is_missing)) return StaticShapes(program.outputs.size());
  // Any input may have one row, which serves for all. So sizes must agree, or one be a number.
  int64_t rows = 1, segments = kUnknownSize;
  for (const int index : program.inputs) {
    const Statement& statement = program.statements[index];
    const std::optional<Shape>& shape = inputs[statement.port].shape;
    const bool is_flat = shape && leading_axes(*shape, statement.width) == 1;
    const int64_t own = is_flat ? shape->front() : kUnknownSize;
    if (!statement.has_a_row_each() || own == 1 || own == rows) continue;
    rows = rows == 1 || own >= 0 ? own : std::max(rows, kUnknownSize);
  }
  if (program.group >= 0) {
    segments = inputs[program.operand(program.statements[program.group], 1).port].count;
  }
  StaticShapes shapes;
  for (const int index : program.outputs) {
    const Statement& output = program.statements[index];
    shapes.push_back(Shape{output.kind() == kWrite ? rows : segments, output.width});
  }
  return shapes;
}

void check_input(const Statement& statement, const Tensor& tensor, DType own_type) {
  const StepKind kind = statement.kind();
  const bool is_index = IndexTypes::visit(tensor.type, [](auto) {});
  if (statement.takes_integers() ? !is_index : tensor.type != own_type) {
    fail(statement.name, " is ", tensor.type, ", but must be ",
         statement.takes_integers() ? one_of(IndexTypes::codes()) : to_text(own_type));
  }
  const auto require = [&](bool fits, auto... wanted) {
    if (!fits) fail(statement.name, " has shape ", tensor.shape, ", but must have ", wanted...);
  };
  if (kind == kRows || kind == kTable || kind == kIdRows) {
    require(leading_axes(tensor.shape, statement.width) > 0, "rows of ", statement.width,
            " elements");
  } else if (kind == kMatrix || kind == kTransposedMatrix) {
    const Shape wanted(statement.numbers.begin(), statement.numbers.end());
    require(tensor.shape == wanted, "shape ", wanted);
  } else if (kind == kIds) {
    require(tensor.rank() == 1, "rank 1");
  } else {
    require(tensor.size() == statement.width, statement.width, " elements");
  }
}

void fail_if_outside(const Statement& ids, const Tensor& tensor, int64_t lowest, int64_t limit) {
  const IdColumn column(ids, tensor);
  for (int64_t i = 0; i < column.count; ++i) {
    if (const int64_t id = column[i]; id < lowest || id >= limit) {
      fail(ids.name, "[", i, "] is ", id, ", but must be in [", lowest, ", ", limit, ")");
    }
  }
}

}  // namespace

Schema row_program_schema() {
  std::vector<DType> any = FloatTypes::codes();
  for (DType code : IndexTypes::codes()) any.push_back(code);
  return {
      .name = "RowProgram",
      .doc =
          "Runs a short program over rows, such as a graph's edges, and stores only its outputs. "
          "The program names the outputs and the inputs but count, in order.",
      .types = FloatTypes::codes(),
      .inputs = {{"first"},
                 {.name = "count", .types = IndexTypes::codes(), .optional = true, .scalar = true},
                 {.name = "others", .types = any, .optional = true, .variadic = true}},
      .outputs = {{.name = "outputs", .variadic = true}},
      .attributes = IdHints::after({required({"program", Attribute::Kind::kText})}),
      .infer_shapes = infer_shapes,
  };
}

RowPlan plan_row_program(const Context& context, const Program& program) {
  const auto given = std::ranges::count_if(context.inputs(), [](const Tensor& x) { return !!x; });
  if (given != std::ssize(program.inputs) || context.output_count() != program.outputs.size()) {
    fail("the node has ", given, " inputs and ", context.output_count(),
         " outputs, but its program has ", program.inputs.size(), " and ", program.outputs.size());
  }
  RowPlan plan = {1, {}};
  plan.grouping.hints = IdHints::of(context.attributes());
  const Statement* longest = nullptr;
  for (const int index : program.inputs) {
    const Statement& statement = program.statements[index];
    if (statement.port >= std::ssize(context.inputs()) || !context.input(statement.port)) {
      fail(statement.name, " is input ", statement.port,
           ", which is missing; input 1 is for a count alone");
    }
    const Tensor& tensor = context.input(statement.port);
    check_input(statement, tensor, context.input(0).type);
    const int64_t rows = rows_of(statement, tensor);
    if (!statement.has_a_row_each() || rows == 1) continue;
    if (longest && rows != plan.rows) {
      fail(statement.name, " has ", rows, " rows, but must have 1, or ", plan.rows, " like ",
           longest->name);
    }
    plan.rows = rows, longest = &statement;
  }
  if (program.group < 0) return plan;

  const Statement& group = program.statements[program.group];
  const Statement &ids = program.operand(group, 0), &count = program.operand(group, 1);
  if (context.input(ids.port).shape[0] != plan.rows) {
    fail(ids.name, " has 1 row, but must have ", plan.rows, " to group them");
  }
  require_sortable(context.input(ids.port));
  plan.grouping.type = context.input(0).type;
  plan.grouping.messages = {
      .count = plan.rows, .data = nullptr, .rows = plan.rows, .width = 1, .indices = {}};
  plan.grouping.segments = {
      checked_segment_count(count.name, context.input(count.port).indices()[0]),
      context.input(ids.port).indices(),
      group.kind() == kGroup ? NegativeIds::kWrap : NegativeIds::kError};
  for (const int index : program.outputs) {
    if (program.statements[index].base() < 0) continue;
    const Statement& base = program.statements[program.statements[index].base()];
    const int64_t rows = rows_of(base, context.input(base.port));
    if (rows != plan.grouping.segments.count) {
      fail(base.name, " has ", rows, " rows, but ", count.name, " is ",
           plan.grouping.segments.count);
    }
  }
  return plan;
}

void fail_on_bad_id(std::span<const Tensor> inputs, const Program& program, const RowPlan& plan) {
  for (const Statement& s : program.statements) {
    if (s.kind() == kLookup) {
      const int64_t rows = rows_of(s, inputs[program.operand(s, 0).port]);
      fail_if_outside(program.operand(s, 1), inputs[program.operand(s, 1).port], -rows, rows);
    } else if (s.kind() == kGroup || s.kind() == kUnsignedGroup) {
      const int64_t count = plan.grouping.segments.count;
      fail_if_outside(program.operand(s, 0), inputs[program.operand(s, 0).port],
                      s.kind() == kGroup ? -count : 0, count);
    }
  }
  if (plan.grouping.hints.are_sorted) fail("ids_are_sorted is 1, but the ids are not");
  fail("the ids changed during the run");
}

}  // namespace ort_ext
