// RowProgram: what a node keeps between runs, and how a run is cut into tasks.
#include <atomic>

#include "core/lazy.h"
#include "cpu/kernels.h"
#include "cpu/rows/job.h"
#include "cpu/segments/sorting.h"

ORT_EXT_BEGIN_ISA
namespace {

using Kind = Instruction::Kind;

constexpr int64_t kMaxTaskMemory = 256 << 20;

// As many as keep a tile in the second-level cache.
int tile_rows_for(const Schedule& schedule, int64_t element_bytes) {
  const int64_t row_bytes = schedule.room_width * element_bytes;
  return std::clamp<int>(kNearCacheBytes / std::max<int64_t>(row_bytes, 1) / kRowStep * kRowStep,
                         kRowStep, kMaxTileRows);
}

template <class N>
struct State final : NodeState {
  explicit State(const NodeInfo& node)
      : program(parse_program(node.attributes.text("program"))),
        schedule(make_schedule(program, VectorOf<N>::kLanes, size_of(node.type) != sizeof(N))),
        tile_rows(tile_rows_for(schedule, sizeof(N))) {
    for (const int index : program.inputs) {
      const Statement& input = program.statements[index];
      has_constant_weights &= input.kind() < StepKind::kVector || node.is_constant(input.port);
    }
    if (program.group < 0) return;
    const auto is_constant = [&](int index) {
      return node.is_constant(program.statements[index].port);
    };
    has_constant_group =
        std::ranges::all_of(program.statements[program.group].operands, is_constant);
  }

  const Program program;
  const Schedule schedule;
  const int tile_rows;
  bool has_constant_weights = true, has_constant_group = false;

  Lazy<Weights<N>> weights;
  Lazy<std::vector<Key>> keys;
};

// The outputs come first, in order, and then what each step reads.
template <class N>
void list_steps_and_sources(Job<N>& job) {
  const int64_t element_bytes = size_of(job.context.input(0).type);
  job.steps.reserve(job.schedule.instructions.size());
  job.sources.reserve(job.program.outputs.size() + job.program.inputs.size());
  for (const int index : job.program.outputs) {
    const Statement& output = job.program.statements[index];
    const int64_t rows = output.kind() == StepKind::kWrite ? job.plan.rows : 1;
    job.sources.push_back(
        {job.outputs[output.port], rows, output.width * element_bytes, {}, !job.keys});
  }
  const int group_ids =
      job.program.group < 0 ? -1 : job.program.statements[job.program.group].operands[0];
  const auto look_up = [&](const void* data, int table, int64_t row_bytes, int ids) {
    const int64_t rows = rows_of(job.program.statements[table], job.input(table));
    job.sources.push_back({data, rows, row_bytes, job.ids(ids), false, ids == group_ids});
  };
  for (const Instruction& instruction : job.schedule.instructions) {
    const auto is_done = [&](int part) { return job.table_products[part] != nullptr; };
    if (!instruction.only_for.empty() && std::ranges::all_of(instruction.only_for, is_done))
      continue;
    job.steps.push_back({&instruction, static_cast<int>(job.sources.size())});

    const Statement& s = job.program.statements[instruction.statement];
    if (instruction.kind == Kind::kRead) {
      const Tensor& x = job.input(instruction.statement);
      const int64_t rows = rows_of(s, x);
      job.sources.push_back({x.data, rows, s.width * element_bytes, {}, rows != 1 && !job.keys});
    } else if (instruction.kind == Kind::kLookup) {
      look_up(job.input(s.operands[0]).data, s.operands[0], s.width * element_bytes, s.operands[1]);
    }
    for (const int index : instruction.parts) {
      const DensePart& part = job.schedule.parts[index];
      for (const int ids : {part.ids, part.minus_ids}) {
        if (ids >= 0 && is_done(index))
          look_up(job.table_products[index], part.table, s.width * sizeof(N), ids);
      }
    }
  }
}

template <class N>
int64_t rows_for_a_task(const Job<N>& job, int64_t most_tasks) {
  int64_t work = 0;
  for (const auto& step : job.steps) {
    const int64_t width = job.program.statements[step.instruction->statement].width;
    work += std::max<int64_t>(width, 8);
    if (const int index = step.instruction->products; index >= 0) {
      work += std::ssize(job.weights.products(index).terms) * job.weights.products(index).strip / 2;
    }
    for (const int part : step.instruction->parts) {
      if (job.table_products[part]) continue;
      work += width * job.schedule.parts[part].depth / kProductsPerElement;
    }
  }
  const int64_t rows = job.plan.rows, fewest = divide_up(kProgramTaskElements, work);
  // A task's first tile is not prefetched, so past the first few a task must be a long one.
  const int64_t wanted = std::max(std::min<int64_t>(rows / fewest, 16), rows / (8 * fewest));
  const int64_t tasks =
      std::min<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(wanted, 1)), most_tasks);
  const int64_t size = std::max<int64_t>(divide_up(rows, tasks), 1);
  return round_up(size, size > 4 * job.tile_rows ? job.tile_rows : kRowStep);
}

template <class N>
std::vector<Task> cut_tasks(const Job<N>& job, int64_t size) {
  std::vector<Task> tasks;
  if (job.program.group < 0) {
    for (int64_t at = 0; at < job.plan.rows; at += size) {
      tasks.push_back({{at, std::min(at + size, job.plan.rows), 0, 0}, false});
    }
    return tasks;
  }
  const SegmentPlan& plan = job.plan.grouping;
  const Order order = job.keys ? Order(plan, {job.keys, job.keys + job.plan.rows}) : Order(plan);
  if (!order.split(size, tasks)) fail_on_bad_id(job.context.inputs(), job.program, job.plan);
  return tasks;
}

template <class N>
void run_tasks(Context& context, const Job<N>& job) {
  const int64_t bytes = ProgramTasks<N>::bytes(job), carried = job.schedule.carried_size;
  const int64_t most = std::clamp<int64_t>(kMaxTaskMemory / bytes, 1, kMaxProgramTasks);
  const std::vector<Task> tasks = cut_tasks(job, rows_for_a_task(job, most));
  const bool has_pieces = std::ranges::count(tasks, true, &Task::is_piece) > 0;
  N* left = context.scratch<N>(has_pieces ? std::ssize(tasks) * carried : 0);

  // A task takes the first block that is free, so only as many are touched as there are threads.
  const int64_t blocks = std::min(std::ssize(tasks), most);
  std::byte* memory = context.scratch<std::byte>(blocks * bytes);
  std::atomic<bool> is_taken[kMaxProgramTasks] = {}, failed = false;
  context.parallel_for(std::ssize(tasks), [&](int64_t index) {
    int64_t block = 0;
    while (is_taken[block].exchange(true)) block = (block + 1) % blocks;
    N* own = tasks[index].is_piece ? left + index * carried : nullptr;
    if (!failed && !ProgramTasks<N>::run(job, tasks[index], memory + block * bytes, own))
      failed = true;
    is_taken[block] = false;
  });
  if (failed) fail_on_bad_id(context.inputs(), job.program, job.plan);

  for (auto first = tasks.begin(); has_pieces && first != tasks.end(); ++first) {
    if (!first->is_piece) continue;
    const auto end = std::ranges::find(first, tasks.end(), false, &Task::is_piece);
    ProgramTasks<N>::join(job, {first, end}, memory, left + (first - tasks.begin()) * carried);
    first = end - 1;
  }
}

// The rows in order of segment; none if they are in that order already.
std::span<const Key> sort_rows(Context& context, const Program& program, const RowPlan& plan) {
  if (program.group < 0 || are_sorted(context, plan.grouping)) return {};
  try {
    return sort_messages(context, plan.grouping);
  } catch (const BadIndex&) {
    fail_on_bad_id(context.inputs(), program, plan);
  }
}

template <class N>
void run(Context& context, const State<N>& state) {
  const Program& program = state.program;
  const RowPlan plan = plan_row_program(context, program);
  const auto lay_out = [&] {
    return Weights<N>(context, program, state.schedule, state.tile_rows);
  };
  const Lazy<Weights<N>> own;
  const Weights<N>& weights = (state.has_constant_weights ? state.weights : own).get(lay_out);
  Job<N> job = {context, program, state.schedule, weights, plan, state.tile_rows};

  const auto keep_keys = [&] {
    const std::span<const Key> keys = sort_rows(context, program, plan);
    return std::vector(keys.begin(), keys.end());
  };
  job.keys = state.has_constant_group ? state.keys.get(keep_keys).data()
                                      : sort_rows(context, program, plan).data();
  for (const int index : program.outputs) {
    const Statement& output = program.statements[index];
    job.outputs.push_back(context.output(output.port, plan.output_shape(output)));
  }
  job.table_products = multiply_tables(context, job);
  list_steps_and_sources(job);
  run_tasks(context, job);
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
