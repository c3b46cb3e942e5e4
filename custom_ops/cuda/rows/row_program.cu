// RowProgram: a block takes a task of several tiles, which lie in its shared memory.
#include "ops/row_program.h"

#include <optional>

#include "cuda/kernels.h"
#include "cuda/rows/reductions.cuh"

namespace ort_ext::cuda {
namespace {

// Two blocks fit the shared memory of a Turing multiprocessor.
constexpr int kTileBytes = 30 << 10, kMostTileRows = 128, kFewestTileRows = 8;
constexpr int64_t kMostTasks = 2048;
// For the tasks' partial results, and for tiles whose one row is too wide for shared memory.
constexpr int64_t kMostScratchBytes = 256 << 20;

template <class N>
struct Job {
  DeviceScript script;
  int64_t rows;
  int tile_rows, room;
  N* wide_tiles;
  Order order;
  Reductions<N> reductions;
  IdSummary* summary;
};

template <class N>
__global__ void __launch_bounds__(kBlock) run_tasks(const __grid_constant__ Job<N> job) {
  __shared__ N shared[kTileBytes / sizeof(N)];
  __shared__ int64_t row_numbers[kMostTileRows];
  __shared__ int segments[kMostTileRows];
  if (job.summary && job.summary->bad) return;
  N* room = job.wide_tiles ? job.wide_tiles + int64_t{blockIdx.x} * job.room : shared;
  const int64_t begin = blockIdx.x * job.reductions.task_rows,
                end = at_most(begin + job.reductions.task_rows, job.rows);
  int turn = 0;
  for (int64_t first = begin; first < end; first += job.tile_rows, ++turn) {
    const int rows = static_cast<int>(at_most<int64_t>(end - first, job.tile_rows));
    if (const int64_t at = first + threadIdx.x; at < first + rows) {
      row_numbers[threadIdx.x] = job.order.entries ? Entry::position(job.order.entries[at]) : at;
      if (job.order.segments.ids)
        segments[threadIdx.x] = static_cast<int>(job.order.segment_at(at));
    }
    __syncthreads();
    const Tile<N> tile = {job.script,    room,
                          job.tile_rows, rows,
                          row_numbers,   job.summary ? &job.summary->bad_lookup : nullptr};
    for (int i = 0; i < job.script.count; ++i) {
      if (!job.script.steps[i].is_work) continue;
      const Step step = job.script.steps[i];
      step.kind > StepKind::kWrite ? job.reductions.add_tile(tile, step, segments, first, turn)
                                   : tile.run(step);
      __syncthreads();
    }
  }
}

template <class N>
__global__ void join_segments(Job<N> job, Step step, Divisor width) {
  const int64_t segment = width.quotient(thread_index());
  if (segment >= job.reductions.groups.count || job.summary->bad) return;
  job.reductions.join(job.script, step, segment, static_cast<int>(width.remainder(thread_index())));
}

// A vector or a matrix in the type that is computed in, with a matrix's outputs side by side.
template <class N>
__global__ void lay_out(Step given, Divisor width, int64_t depth, N* out) {
  const int64_t at = thread_index(), row = width.quotient(at);
  if (row >= depth) return;
  out[at] = read_element<N>(
      given, given.kind == StepKind::kTransposedMatrix ? width.remainder(at) * depth + row : at);
}

// The script's steps, with this run's inputs and outputs.
template <class N>
std::vector<Step> bind_tensors(Context& context, Stream& stream, const Script& script,
                               const RowPlan& plan) {
  std::vector<Step> steps = script.steps;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Statement& s = script.program.statements[i];
    Step& step = steps[i];
    if (s.step->makes_output()) {
      const Shape shape = plan.output_shape(s);
      step.data = context.output(s.port, shape), step.rows = shape[0],
      step.type = context.input(0).type;
    } else if (s.kind() == StepKind::kColumn) {
      const IdColumn column(s, context.input(s.port));
      step.data = const_cast<void*>(column.ids.data), step.rows = column.count,
      step.type = column.ids.type;
    } else if (s.step->takes_input()) {
      const Tensor& tensor = context.input(s.port);
      step.data = const_cast<void*>(tensor.data), step.rows = rows_of(s, tensor),
      step.type = tensor.type;
      const bool is_narrow = s.kind() >= StepKind::kVector && size_of(tensor.type) != sizeof(N);
      if (!is_narrow && s.kind() != StepKind::kTransposedMatrix) continue;
      N* own = stream.scratch<N>(tensor.size());
      stream.launch(lay_out<N>, thread_for_each(tensor.size()), step, Divisor(s.width), step.rows,
                    own);
      step.data = own;
    }
  }
  return steps;
}

DeviceScript upload(Stream& stream, std::span<const Step> steps, std::span<const int> details) {
  std::vector<std::byte> bytes;
  for (const auto part : {std::as_bytes(steps), std::as_bytes(details)})
    bytes.insert(bytes.end(), part.begin(), part.end());
  const auto* copy = static_cast<const Step*>(stream.upload(bytes));
  return {copy, reinterpret_cast<const int*>(copy + steps.size()), static_cast<int>(steps.size())};
}

// Settles the sizes of tiles and tasks, and gives the number of tasks.
template <class N>
int64_t divide_work(Stream& stream, const Script& script, Job<N>& job) {
  const int64_t row_bytes = std::max(script.room, 1) * int64_t{sizeof(N)},
                fitting = kTileBytes / row_bytes;
  const int64_t task_bytes =
      Reductions<N>::kSlots * script.carried * sizeof(Partial<N>) + row_bytes;
  const int64_t most_tasks = std::clamp<int64_t>(kMostScratchBytes / task_bytes, 1, kMostTasks);
  const int64_t wanted =
      std::clamp<int64_t>(divide_up(job.rows, 2 * most_tasks), kFewestTileRows, kMostTileRows);
  job.tile_rows = static_cast<int>(std::clamp<int64_t>(fitting, 1, wanted)), job.room = script.room;
  const int64_t pair = 2 * job.tile_rows;
  job.reductions.task_rows = pair * std::max<int64_t>(divide_up(job.rows, pair * most_tasks), 1);
  const int64_t tasks = divide_up(job.rows, job.reductions.task_rows);
  if (fitting == 0) job.wide_tiles = stream.scratch<N>(tasks * script.room);
  job.reductions.carried = script.carried;
  if (script.carried > 0)
    job.reductions.partials =
        stream.scratch<Partial<N>>(tasks * Reductions<N>::kSlots * script.carried);
  return tasks;
}

[[noreturn]] void fail_as_on_cpu(const Context& context, Stream& stream, const Program& program,
                                 const RowPlan& plan) {
  std::vector<Tensor> inputs(context.inputs().begin(), context.inputs().end());
  std::vector<HostIndices> copies;
  for (const Statement& s : program.statements) {
    if (!s.takes_ids()) continue;
    Tensor& ids = inputs[s.port];
    ids.data = copies.emplace_back(stream.on_host(ids.indices(), ids.size())).words.data();
  }
  fail_on_bad_id(inputs, program, plan);
}

template <class N>
void run(Context& context, Stream& stream, const Script& script, RowPlan& plan) {
  const Program& program = script.program;
  const std::vector<Step> steps = bind_tensors<N>(context, stream, script, plan);
  Job<N> job = {};
  job.script = upload(stream, steps, script.details), job.rows = plan.rows;
  if (program.group >= 0) {
    const Grouping grouping(stream, plan.grouping, Grouping::kWithoutWaiting);
    job.order = grouping.order(), job.summary = grouping.on_device();
    job.reductions.groups = grouping.segments(job.order);
  } else if (std::ranges::count(steps, StepKind::kLookup, &Step::kind)) {
    job.summary = stream.zeroed_scratch<IdSummary>();
  }
  const int64_t tasks = divide_work(stream, script, job);
  stream.launch(run_tasks<N>, {tasks}, job);
  for (const Step& step : steps) {
    if (step.kind <= StepKind::kWrite) continue;
    stream.launch(join_segments<N>, thread_for_each(step.rows * step.width), job, step,
                  Divisor(step.width));
  }
  if (!job.summary) return;
  if (!stream.is_captured() && !plan.grouping.hints.are_checked) {
    if (stream.read(job.summary).has_failed()) fail_as_on_cpu(context, stream, program, plan);
    return;
  }
  for (const int index : program.outputs) {
    const Step& output = steps[index];
    spoil_if_bad(stream, job.summary, output.data,
                 output.rows * output.width * size_of(output.type));
  }
}

}  // namespace

std::unique_ptr<NodeState> prepare_row_program(const NodeInfo& node) {
  return std::make_unique<Script>(node.attributes.text("program"));
}

void row_program(Context& context, Stream& stream) {
  const Script& script = context.state<Script>();
  RowPlan plan = plan_row_program(context, script.program);
  (context.input(0).type == DType::kFloat64 ? run<double> : run<float>)(context, stream, script,
                                                                        plan);
}

}  // namespace ort_ext::cuda
