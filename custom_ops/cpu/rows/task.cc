// One task of a row program: takes its rows a tile at a time through the instructions.
#include <cstring>

#include "cpu/rows/job.h"
#include "cpu/rows/runs.h"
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
    return reinterpret_cast<T*>(offset_by(memory_, std::exchange(size_, size_ + round_up(count * sizeof(T), kCacheLine))));
  }
  int64_t size() const { return size_; }

 private:
  std::byte* memory_;
  int64_t size_ = 0;
};

template <class N>
class Task {
  using V = VectorOf<N>;

 public:
  Task(const Job<N>& job, Layout& layout) : job_(job), schedule_(job.schedule), tile_(job.tile_rows) {
    size_t most = 0;
    for (const Instruction& each : schedule_.instructions) most = std::max(most, each.operands.size() + 2 * each.parts.size());
    room_ = layout.take<N>(schedule_.room_width * tile_);
    carried_ = layout.take<N>(schedule_.carried_size);
    addresses_ = layout.take<const N*>((schedule_.values.size() + 2 * schedule_.parts.size()) * tile_);
    values_ = layout.take<Rows<N>>(schedule_.values.size());
    operands_ = layout.take<Rows<N>>(most);
    products_ = layout.take<typename Layer<N>::Product>(most);
    addends_ = layout.take<typename Layer<N>::Addend>(most);
  }

  bool run(int64_t begin, int64_t end) {
    place_values();
    const bool has_group = job_.program.group >= 0;
    if (has_group) unwritten_ = begin == 0 ? 0 : job_.segment_at(begin);
    for (first_ = begin; first_ < end; first_ += rows_) {
      rows_ = static_cast<int>(std::min<int64_t>(tile_, end - first_));
      padded_ = static_cast<int>(round_up(rows_, kRowStep));
      for (int r = 0; r < padded_; ++r) {
        const int64_t place = first_ + std::min(r, rows_ - 1);
        positions_[r] = job_.keys ? job_.keys[place].payload() : place;
      }
      if (has_group) find_runs(end);
      for (const Instruction& instruction : schedule_.instructions) {
        if (!is_idle(instruction) && !execute(instruction)) return false;
      }
    }
    if (has_group) clear_up_to(end < job_.plan.rows ? job_.segment_at(end) : job_.plan.grouping.segments.count);
    return true;
  }

 private:
  N* room_of(int value) const { return room_ + schedule_.values[value].room * tile_; }

  void place_values() {
    for (size_t i = 0; i < schedule_.values.size(); ++i) {
      const TileValue& value = schedule_.values[i];
      const bool is_packed = value.room >= 0 || (value.constant >= 0 && Weights<N>::is_tiled(value));
      values_[i] = {addresses_ + i * tile_, value.width, is_packed};
      if (value.room < 0 && value.constant < 0) continue;
      const N* first = value.room >= 0 ? room_of(i) : job_.weights.constant(i);
      for (int r = 0; r < tile_; ++r) values_[i].at[r] = first + (is_packed ? r * value.width : 0);
    }
    runs_.count = 0, runs_.last_goes_on = false;
  }

  void find_runs(int64_t end) {
    runs_.rows_before = runs_.last_goes_on ? runs_.length(runs_.count - 1) : 0;
    int count = 0;
    int64_t previous = -1;
    for (int r = 0; r < rows_; ++r) {
      const int64_t segment = job_.segment_at(first_ + r);
      runs_.start[count] = r, runs_.segment[count] = segment;
      count += segment != std::exchange(previous, segment);
    }
    runs_.count = count, runs_.start[count] = rows_;
    runs_.last_goes_on = first_ + rows_ < end && job_.segment_at(first_ + rows_) == previous;
    for (int run = 0; run < count; ++run) {
      if (runs_.segment[run] > unwritten_) clear_up_to(runs_.segment[run]);
      unwritten_ = runs_.segment[run] + 1;
    }
  }

  // An empty segment is 0.
  void clear_up_to(int64_t segment) {
    for (const int index : job_.program.outputs) {
      const Statement& output = job_.program.statements[index];
      if (output.kind() == StepKind::kWrite || segment <= unwritten_) continue;
      const int64_t bytes = output.width * size_of(job_.context.input(0).type);
      std::memset(offset_by(job_.outputs[output.port], unwritten_ * bytes), 0, (segment - unwritten_) * bytes);
    }
  }

  bool is_idle(const Instruction& instruction) const {
    const auto is_done = [&](int part) { return job_.table_products[part] != nullptr; };
    return !instruction.only_for.empty() && std::ranges::all_of(instruction.only_for, is_done);
  }

  bool execute(const Instruction& instruction) {
    const Statement& statement = job_.program.statements[instruction.statement];
    const std::span<const Rows<N>> operands(operands_, instruction.operands.size());
    for (size_t i = 0; i < operands.size(); ++i) operands_[i] = values_[instruction.operands[i]];
    const int result = instruction.result;
    N* out = result >= 0 && schedule_.values[result].room >= 0 ? room_of(result) : nullptr;
    const double number = statement.numbers.empty() ? 0 : statement.numbers[0];
    switch (instruction.kind) {
      case Kind::kRead:
        read(job_.input(instruction.statement), result, out);
        break;
      case Kind::kLookup:
        if (!find_rows(statement.operands[0], statement.operands[1])) return false;
        take_rows(job_.input(statement.operands[0]), indices_, result, out);
        break;
      case Kind::kSlice:
        for (int r = 0; r < padded_; ++r) values_[result].at[r] = operands[0].at[r] + static_cast<int64_t>(number);
        break;
      case Kind::kConcat:
        RowSteps<N>::concat(operands, rows_, out);
        break;
      case Kind::kRepeat:
        RowSteps<N>::repeat(operands[0], instruction.repeat, rows_, out);
        break;
      case Kind::kElementwise:
        RowSteps<N>::elementwise(instruction.formula, static_cast<float>(number), operands, instruction.repeat, rows_, out);
        break;
      case Kind::kDense:
        return dense(instruction, operands, out);
      case Kind::kLayerNorm:
        RowSteps<N>::layer_norm(operands, static_cast<N>(number), rows_, out);
        break;
      case Kind::kBatchNorm:
        RowSteps<N>::batch_norm(operands, static_cast<N>(number), rows_, out);
        break;
      case Kind::kSum:
        RowSteps<N>::sum(operands, static_cast<int64_t>(number), rows_, out);
        break;
      case Kind::kPowers:
        softmax_powers(operands[0], runs_, carried_ + instruction.carried, out);
        break;
      case Kind::kWrite:
        write(statement, operands[0]);
        break;
      case Kind::kReduce:
        reduce(statement, operands, carried_ + instruction.carried);
    }
    return true;
  }

  // Sets indices_ to the rows of `table` that `ids` names. False if one is bad.
  bool find_rows(int table, int ids) {
    const Tensor& given = job_.input(ids);
    const int64_t limit = job_.input(table).shape[0], step = given.shape[0] != 1;
    bool is_bad = false;
    const auto find = [&](const auto* values) HWY_ATTR {
      for (int r = 0; r < padded_; ++r) {
        const int64_t id = values[positions_[r] * step];
        indices_[r] = id < 0 ? id + limit : id;
        is_bad |= static_cast<uint64_t>(indices_[r]) >= static_cast<uint64_t>(limit);
      }
    };
    given.type == DType::kInt64 ? find(given.as<int64_t>()) : find(given.as<int32_t>());
    return !is_bad;
  }

  void point_at(const N* table, int64_t width, const int64_t* indices, const N** rows) const {
    for (int r = 0; r < padded_; ++r) rows[r] = table + indices[r] * width;
  }

  // The half types are widened into `room`. The others are read where they lie.
  void take_rows(const Tensor& table, const int64_t* indices, int value, N* room) {
    const int64_t width = values_[value].width;
    if (room) {
      for (int r = 0; r < rows_; ++r) read_elements(table, indices[r] * width, width, room + r * width);
      return;
    }
    const N** rows = values_[value].at;
    point_at(table.as<N>(), width, indices, rows);
    for (int r = 0; r < rows_; ++r) {
      if (r > 0 && rows[r] == rows[r - 1]) continue;
      for (size_t at = 0; at < width * sizeof(N); at += kCacheLine) prefetch(rows[r], at);
    }
  }

  void read(const Tensor& input, int value, N* room) {
    const bool is_broadcast = input.shape[0] == 1;
    if (is_broadcast) std::fill_n(indices_, padded_, 0);
    const int64_t* indices = is_broadcast ? indices_ : positions_;
    if (!room) values_[value].is_packed = !is_broadcast && !job_.keys;
    if (room || job_.keys) return take_rows(input, indices, value, room);
    point_at(input.as<N>(), values_[value].width, indices, values_[value].at);
  }

  bool dense(const Instruction& instruction, std::span<const Rows<N>> operands, N* out) {
    const int64_t width = values_[instruction.result].width;
    size_t products = 0, addends = 0;
    for (const int index : instruction.parts) {
      const DensePart& part = schedule_.parts[index];
      if (!job_.table_products[index]) {
        products_[products++] = {values_[part.value].at, values_[part.value].width, job_.weights.matrix(index)};
        continue;
      }
      for (int side = 0; side < (part.minus_ids >= 0 ? 2 : 1); ++side) {
        if (!find_rows(part.table, side == 0 ? part.ids : part.minus_ids)) return false;
        const N** rows = addresses_ + (schedule_.values.size() + 2 * index + side) * tile_;
        point_at(job_.table_products[index], width, indices_, rows);
        addends_[addends++] = {rows, side == 0 ? N(1) : N(-1)};
      }
    }
    for (const Rows<N>& operand : operands) addends_[addends++] = {operand.at, 1};
    run_layer<N>({{products_, products}, {addends_, addends}, width, instruction.clamps}, rows_, out);
    return true;
  }

  // Rounds `count` elements into the output, from its element `first` on.
  void store_elements(const Statement& output, const N* from, int64_t first, int64_t count) const {
    FloatTypes::visit(job_.context.input(0).type, [&]<class T>(T) HWY_ATTR {
      if constexpr (std::is_same_v<Compute<T>, N>) convert(from, count, static_cast<T*>(job_.outputs[output.port]) + first);
    });
  }

  void write(const Statement& output, Rows<N> x) const {
    if (x.is_packed && !job_.keys) return store_elements(output, x.at[0], first_ * x.width, rows_ * x.width);
    for (int r = 0; r < rows_; ++r) store_elements(output, x.at[r], positions_[r] * x.width, x.width);
  }

  void reduce(const Statement& output, std::span<const Rows<N>> operands, N* carried) const {
    const Reduction reduction = output.step->reduction;
    if (reduction == Reduction::kMin) return reduce_runs<Minimum>(output, operands, carried);
    if (reduction == Reduction::kMax) return reduce_runs<Maximum>(output, operands, carried);
    reduce_runs<Sum>(output, operands, carried);
  }

  template <class Reducer>
  HWY_NOINLINE void reduce_runs(const Statement& output, std::span<const Rows<N>> operands, N* carried) const {
    const Rows<N> x = operands.front(), powers = operands.back();
    const bool is_softmax = std::is_same_v<Reducer, Sum> && operands.size() == 2;
    const bool is_mean = output.step->reduction == Reduction::kMean;
    const bool is_narrowed = size_of(job_.context.input(0).type) != sizeof(N);
    const int64_t heads = powers.width, head_size = x.width / heads;
    N* divisors = carried + x.width;
    if (is_softmax && runs_.resumes(0)) {
      const auto times = [](V total, V factor) HWY_ATTR { return total * factor; };
      for_each_head(carried, head_size, divisors + 2 * heads, heads, times);
      for_each_head(divisors, 1, divisors + 2 * heads, heads, times);
    }
    for (int run = 0; run < runs_.count; ++run) {
      const bool ends = runs_.ends(run);
      const int64_t first = runs_.segment[run] * x.width;
      N* to = ends && !is_narrowed ? static_cast<N*>(job_.outputs[output.port]) + first : carried;
      fold_run<Reducer>(x, runs_, run, carried, static_cast<N>(is_mean && ends ? runs_.length(run) : 1), to);
      if (is_softmax) {
        fold_run<Sum>(powers, runs_, run, divisors, N(1), divisors);
        if (ends) for_each_head(to, head_size, divisors, heads, [](V total, V divisor) HWY_ATTR { return total / divisor; });
      }
      if (ends && is_narrowed) store_elements(output, carried, first, x.width);
    }
  }

  const Job<N>& job_;
  const Schedule& schedule_;
  const int tile_;

  N *room_, *carried_;
  const N** addresses_;
  Rows<N>*values_, *operands_;
  typename Layer<N>::Product* products_;
  typename Layer<N>::Addend* addends_;

  // The current tile.
  int64_t first_ = 0, unwritten_ = 0;
  int rows_ = 0, padded_ = 0;
  int64_t positions_[kMaxTileRows], indices_[kMaxTileRows];
  Runs runs_;
};

}  // namespace

template <class N>
int64_t task_bytes(const Job<N>& job) {
  Layout layout(nullptr);
  Task<N>(job, layout);
  return layout.size();
}

template <class N>
bool run_rows(const Job<N>& job, int64_t begin, int64_t end, std::byte* memory) {
  Layout layout(memory);
  return Task<N>(job, layout).run(begin, end);
}

template int64_t task_bytes(const Job<float>&);
template int64_t task_bytes(const Job<double>&);
template bool run_rows(const Job<float>&, int64_t, int64_t, std::byte*);
template bool run_rows(const Job<double>&, int64_t, int64_t, std::byte*);

ORT_EXT_END_ISA
