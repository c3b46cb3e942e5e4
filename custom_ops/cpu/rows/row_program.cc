// RowProgram: what a node keeps between runs, and how a run is cut into tasks.
#include <atomic>
#include <mutex>
#include <optional>

#include "cpu/kernels.h"
#include "cpu/rows/job.h"
#include "cpu/rows/runs.h"
#include "cpu/segments/sorting.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kMaxTasks = 256, kMaxTaskMemory = 64 << 20;
// The least that is worth waking a thread, in elements that pass through a step.
constexpr int64_t kTaskWork = 128 << 10;
// So many products of a dense layer take as long as one such element.
constexpr int64_t kProductsPerElement = 4;

// As many as keep a tile in the nearest caches.
int tile_rows_for(const Schedule& schedule, int64_t element_bytes) {
  const int64_t row_bytes = schedule.room_width * element_bytes;
  return row_bytes <= 256 ? kMaxTileRows : row_bytes <= 8192 ? 2 * kRowStep : kRowStep;
}

template <class N>
struct State final : NodeState {
  explicit State(const NodeInfo& node)
      : program(parse_program(node.attributes.text("program"))),
        schedule(make_schedule(program, VectorOf<N>::kLanes, size_of(node.type) != sizeof(N))),
        tile_rows(tile_rows_for(schedule, sizeof(N))) {
    for (const int index : program.inputs) {
      const Statement& input = program.statements[index];
      if (input.kind() >= StepKind::kVector && !node.is_constant(input.port)) has_constant_weights = false;
    }
  }

  const Program program;
  const Schedule schedule;
  const int tile_rows;
  bool has_constant_weights = true;

  // Constant weights are laid out by the first run, once it has checked their shapes.
  mutable std::once_flag laying_out;
  mutable std::optional<Weights<N>> weights;
};

template <class N>
int64_t work_for_a_row(const Job<N>& job) {
  int64_t work = 0;
  for (const Instruction& instruction : job.schedule.instructions) {
    const int64_t width = job.program.statements[instruction.statement].width;
    work += std::max<int64_t>(width, VectorOf<float>::kLanes);
    for (const int part : instruction.parts) {
      if (job.table_products[part]) continue;
      work += width * job.schedule.values[job.schedule.parts[part].value].width / kProductsPerElement;
    }
  }
  return work;
}

// Where each task begins, and the last one ends. A segment is never cut, so one task owns its row.
template <class N>
std::vector<int64_t> cut_tasks(const Job<N>& job, int64_t task_bytes) {
  const int64_t rows = job.plan.rows;
  const int64_t most = std::clamp<int64_t>(kMaxTaskMemory / task_bytes, 1, kMaxTasks);
  const int64_t wanted = std::clamp<int64_t>(rows / divide_up(kTaskWork, work_for_a_row(job)), 1, most);
  const int64_t size = round_up(divide_up(rows, wanted), job.tile_rows);
  std::vector<int64_t> bounds = {0};
  do {
    int64_t end = std::min(bounds.back() + size, rows);
    while (job.program.group >= 0 && end < rows && job.segment_at(end) == job.segment_at(end - 1)) ++end;
    bounds.push_back(end);
  } while (bounds.back() < rows);
  return bounds;
}

template <class N>
void run(Context& context, const State<N>& state) {
  const Program& program = state.program;
  const RowPlan plan = plan_row_program(context, program);
  std::optional<Weights<N>> own;
  const auto lay_out = [&](auto& weights) { weights.emplace(context, program, state.schedule, state.tile_rows); };
  state.has_constant_weights ? std::call_once(state.laying_out, lay_out, state.weights) : lay_out(own);
  Job<N> job = {context, program, state.schedule, own ? *own : *state.weights, plan, state.tile_rows};

  if (program.group >= 0 && !are_sorted(context, plan.grouping)) {
    try {
      job.keys = sort_messages(context, plan.grouping).data();
    } catch (const BadIndex&) {
      fail_on_bad_id(context, program, plan);
    }
  }
  for (const int index : program.outputs) {
    const Statement& output = program.statements[index];
    job.outputs.push_back(context.output(output.port, plan.output_shape(output)));
  }
  job.table_products = multiply_tables(context, job);

  // A task takes the first block that is free, so only as many are touched as there are threads.
  const int64_t bytes = task_bytes(job);
  const std::vector<int64_t> bounds = cut_tasks(job, bytes);
  std::byte* blocks = context.scratch<std::byte>((std::ssize(bounds) - 1) * bytes);
  std::atomic<bool> is_taken[kMaxTasks] = {}, failed = false;
  context.parallel_for(std::ssize(bounds) - 1, [&](int64_t task) {
    int64_t block = 0;
    while (is_taken[block].exchange(true)) block = (block + 1) % (std::ssize(bounds) - 1);
    if (!failed && !run_rows(job, bounds[task], bounds[task + 1], blocks + block * bytes)) failed = true;
    is_taken[block] = false;
  });
  if (failed) fail_on_bad_id(context, program, plan);
}

}  // namespace

std::unique_ptr<NodeState> prepare_row_program(const NodeInfo& node) {
  if (node.type == DType::kFloat64) return std::make_unique<State<double>>(node);
  return std::make_unique<State<float>>(node);
}

void row_program(Context& context) {
  if (context.input(0).type == DType::kFloat64) return run(context, context.state<State<double>>());
  run(context, context.state<State<float>>());
}

ORT_EXT_END_ISA
