// One task of a row program: takes its rows a tile at a time through the instructions.
#include "cpu/rows/sinks.h"
#include "cpu/rows/steps.h"

ORT_EXT_BEGIN_ISA
namespace {

using Kind = Instruction::Kind;

// Hands out the pieces of a task's memory. Without memory it only counts them.
class Layout {
 public:
  explicit Layout(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t start = std::exchange(size_, size_ + round_up(count * sizeof(T), kCacheLine));
    return reinterpret_cast<T*>(offset_by(memory_, start));
  }
  int64_t size() const { return size_; }

 private:
  std::byte* memory_;
  int64_t size_ = 0;
};

template <class N>
class Interpreter {
 public:
  Interpreter(const Job<N>& job, Layout& layout)
      : job_(job), schedule_(job.schedule), tile_(job.tile_rows) {
    size_t most = 0;
    for (const Instruction& each : schedule_.instructions) {
      most = std::max(most, each.operands.size() + 2 * each.parts.size());
    }
    room_ = layout.take<N>(schedule_.room_width * tile_);
    carried_ = layout.take<N>(schedule_.carried_size);
    addresses_ = layout.take<const N*>(schedule_.values.size() * tile_);
    located_ = layout.take<const void*>(job.sources.size() * tile_);
    located_next_ = layout.take<const void*>(job.sources.size() * tile_);
    for (const RowSource& source : job.sources)
      strip_count_ += divide_up(source.bytes_to_prefetch(), Strip::kBytes);
    strips_ = layout.take<Strip>(strip_count_);
    values_ = layout.take<Rows<N>>(schedule_.values.size());
    operands_ = layout.take<Rows<N>>(most);
    products_ = layout.take<typename Layer<N>::Product>(most);
    followers_ = layout.take<typename Layer<N>::Operand>(most);
  }

  bool run(const Task& task, N* left) {
    Sinks<N> sinks(job_, task, room_, carried_);
    place_values();
    list_strips();
    if (!locate_next(task.begin, task.end)) return false;
    for (int64_t first = task.begin; first < task.end; first += rows_) {
      rows_ = static_cast<int>(std::min<int64_t>(tile_, task.end - first));
      std::swap(located_, located_next_);
      if (!locate_next(first + rows_, task.end)) return false;
      sinks.begin_tile(first, rows_);
      for (const auto& step : job_.steps) execute(*step.instruction, step.source, sinks);
      for (int r = 0; r < rows_ && !ahead_.rest().strips.empty(); ++r) ahead_.rest().fetch(r);
    }
    sinks.end_task(left);
    return true;
  }

  void join(std::span<const Task> pieces, N* left) {
    Sinks<N>(job_, pieces.front(), room_, carried_).join(pieces, left);
  }

 private:
  N* room_of(int value) const { return room_ + schedule_.values[value].room * tile_; }
  const N** located(int source) const {
    return reinterpret_cast<const N**>(located_ + source * tile_);
  }

  void place_values() {
    for (size_t i = 0; i < schedule_.values.size(); ++i) {
      const TileValue& value = schedule_.values[i];
      const bool is_packed =
          value.room >= 0 || (value.constant >= 0 && Weights<N>::is_tiled(value));
      values_[i] = {addresses_ + i * tile_, value.width, is_packed};
      if (value.room < 0 && value.constant < 0) continue;
      const N* first = value.room >= 0 ? room_of(i) : job_.weights.constant(i);
      const int64_t stride = is_packed ? value.width : 0;
      for (int r = 0, rows = tile_; r < rows; ++r) addresses_[i * rows + r] = first + r * stride;
    }
  }

  void list_strips() const {
    Strip* strip = strips_;
    for (int i = 0; i < std::ssize(job_.sources); ++i) {
      const int bytes = static_cast<int>(job_.sources[i].bytes_to_prefetch());
      for (int at = 0; at < bytes; at += Strip::kBytes)
        *strip++ = {i * tile_, at, at + kCacheLine < bytes ? at + kCacheLine : at};
    }
  }

  // Finds the rows of the tile that begins at `first`, if there is one. False if an id is bad.
  bool locate_next(int64_t first, int64_t end) {
    const int count = static_cast<int>(std::min<int64_t>(tile_, end - first));
    for (size_t i = 0; count > 0 && i < job_.sources.size(); ++i) {
      if (!job_.sources[i].locate(job_.keys, first, count, located_next_ + i * tile_)) return false;
    }
    ahead_.restart(count > 0 && strip_count_ > 0 ? Upcoming{located_next_, {strips_, strip_count_}}
                                                 : Upcoming{});
    return true;
  }

  // Where a result goes: its room or, if that saves a copy, straight to its output.
  N* place_result(const Instruction& instruction) {
    const int value = instruction.result;
    if (value < 0 || schedule_.values[value].room < 0) return nullptr;
    const int output = schedule_.values[value].output;
    if (output >= 0 && !job_.keys && !job_.is_widened()) {
      // A dense layer writes whole blocks of rows, for which the last tile may have no place.
      values_[value].at = rows_ % kRowStep ? addresses_ + value * tile_ : located(output);
    }
    return const_cast<N*>(values_[value].at[0]);
  }

  void execute(const Instruction& instruction, int source, Sinks<N>& sinks) {
    using Steps = RowSteps<N>;
    const Statement& statement = job_.program.statements[instruction.statement];
    const std::span<const Rows<N>> operands(operands_, instruction.operands.size());
    for (size_t i = 0; i < operands.size(); ++i) operands_[i] = values_[instruction.operands[i]];
    N* out = place_result(instruction);
    const double number = statement.numbers.empty() ? 0 : statement.numbers[0];
    switch (instruction.kind) {
      case Kind::kRead:
      case Kind::kLookup:
        return read(source, values_[instruction.result], out);
      case Kind::kSlice:
        for (int r = 0; r < round_up(rows_, kRowStep); ++r) {
          values_[instruction.result].at[r] = operands[0].at[r] + static_cast<int64_t>(number);
        }
        return;
      case Kind::kConcat:
        return Steps::concat(operands, rows_, out);
      case Kind::kRepeat:
        return Steps::repeat(operands[0], instruction.repeat, rows_, out);
      case Kind::kTake:
        return Steps::take(operands[0], statement, rows_, out);
      case Kind::kProducts:
        return job_.weights.products(instruction.products)
            .run(operands, instruction.by_run ? &sinks.runs() : nullptr, rows_, out, ahead_);
      case Kind::kElementwise:
        return Steps::elementwise(instruction, static_cast<float>(number), operands, rows_, out,
                                  ahead_);
      case Kind::kDense:
        return dense(instruction, source, operands, out);
      case Kind::kLayerNorm:
        return Steps::layer_norm(operands, static_cast<N>(number), rows_, out, ahead_);
      case Kind::kBatchNorm:
        return Steps::batch_norm(operands, static_cast<N>(number), rows_, out);
      case Kind::kSum:
        return Steps::sum(operands, static_cast<int64_t>(number), rows_, out, ahead_);
      case Kind::kMax:
        return Steps::max(operands[0], static_cast<int64_t>(number), rows_, out);
      case Kind::kSoftmax:
        return sinks.softmax(instruction, operands[0], out, ahead_);
      case Kind::kWrite:
        return sinks.write(operands[0], located_ + statement.port * tile_, rows_);
      case Kind::kReduce:
        return sinks.reduce(instruction, operands, ahead_);
    }
  }

  // The half types are widened into `room`. The others are read where they lie.
  void read(int source, Rows<N>& value, N* room) {
    if (!room) {
      value.at = located(source), value.is_packed = job_.sources[source].is_in_order;
      return;
    }
    for (int r = 0; r < rows_; ++r) {
      widen_elements(job_.context.input(0).type, located_[source * tile_ + r], value.width,
                     room + r * value.width);
    }
  }

  void dense(const Instruction& instruction, int source, std::span<const Rows<N>> operands,
             N* out) {
    using enum OperandUse;
    size_t products = 0, followers = 0;
    int64_t groups = 1;
    for (const int index : instruction.parts) {
      const DensePart& part = schedule_.parts[index];
      if (job_.table_products[index]) {
        followers_[followers++] = {located(source++), kAdd};
        if (part.minus_ids >= 0) followers_[followers++] = {located(source++), kSubtract};
      } else {
        const Rows<N>& x = values_[part.value];
        products_[products++] = {x.at, part.depth, job_.weights.matrix(index)};
        groups = x.width / part.depth;
      }
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool multiplies = i < instruction.multiplies.size() && instruction.multiplies[i];
      followers_[followers++] = {operands[i].at, !multiplies              ? kAdd
                                                 : operands[i].width == 1 ? kMultiplyByNumber
                                                                          : kMultiply};
    }
    const int64_t width = values_[instruction.result].width / groups;
    Layer<N> layer = {
        {products_, products}, {followers_, followers}, width, instruction.clamps, groups};
    for (; layer.group < groups; ++layer.group) run_layer(layer, rows_, out, ahead_);
  }

  const Job<N>& job_;
  const Schedule& schedule_;
  const int tile_;

  N *room_, *carried_;
  const N** addresses_;
  const void **located_, **located_next_;  // Each source's rows, in this tile and the next.
  Strip* strips_;
  size_t strip_count_ = 0;
  Rows<N>*values_, *operands_;
  typename Layer<N>::Product* products_;
  typename Layer<N>::Operand* followers_;

  int rows_ = 0;
  Prefetches ahead_;
};

}  // namespace

template <class N>
int64_t ProgramTasks<N>::bytes(const Job<N>& job) {
  Layout layout(nullptr);
  Interpreter<N>(job, layout);
  return layout.size();
}

template <class N>
bool ProgramTasks<N>::run(const Job<N>& job, const Task& task, std::byte* memory, N* left) {
  Layout layout(memory);
  return Interpreter<N>(job, layout).run(task, left);
}

template <class N>
void ProgramTasks<N>::join(const Job<N>& job, std::span<const Task> pieces, std::byte* memory,
                           N* left) {
  Layout layout(memory);
  Interpreter<N>(job, layout).join(pieces, left);
}

template struct ProgramTasks<float>;
template struct ProgramTasks<double>;

ORT_EXT_END_ISA
