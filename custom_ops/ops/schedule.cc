#include "ops/schedule.h"

#include <algorithm>
#include <map>
#include <utility>

namespace ort_ext {
namespace {

using Kind = Instruction::Kind;

class Scheduler {
 public:
  Scheduler(const Program& program, int lanes, bool copies_inputs)
      : program_(program), lanes_(lanes), copies_inputs_(copies_inputs), uses_(program.statements.size()) {
    for (const Statement& statement : program.statements) {
      for (const int operand : statement.operands) ++uses_[operand];
    }
  }

  // A value is scheduled when it is first asked for, so what a merged step leaves out never is.
  // Asking in the program's order keeps the recursion shallow.
  Schedule run() {
    for (int index = std::ssize(uses_) - 1; index >= 0; --index) {
      const Statement& s = at(index);
      if (!s.step->makes_output() && !is_needed_[index]) continue;
      for (const int operand : s.operands) is_needed_[operand] = true;
    }
    for (int index = 0; index < std::ssize(uses_); ++index) {
      if (at(index).step->makes_output()) {
        add_output(index);
      } else if (is_needed_[index] && depth_of(index) >= kDeepest) {
        value(index);
        depths_[index] = 0;
      }
    }
    mark_parts_own();
    give_room();
    return std::move(schedule_);
  }

 private:
  static constexpr int kDeepest = 32;

  const Statement& at(int index) const { return program_.statements[index]; }
  bool is(int index, std::string_view step) const { return at(index).step->name == step; }
  bool is_constant(int index) const { return is(index, "vector") || is(index, "number"); }
  // Whether its one reader may do its work too.
  bool is_inner(int index, std::string_view step) const {
    return is(index, step) && uses_[index] == 1 && !values_.contains({index, at(index).width});
  }

  int depth_of(int index) {
    for (const int operand : at(index).operands) depths_[index] = std::max(depths_[index], depths_[operand] + 1);
    return depths_[index];
  }

  int emit(Instruction instruction, int64_t width, bool needs_room = true) {
    instruction.result = static_cast<int>(schedule_.values.size());
    schedule_.values.push_back({width, needs_room ? 0 : -1});
    schedule_.instructions.push_back(std::move(instruction));
    return schedule_.instructions.back().result;
  }

  int value(int index) { return value(index, at(index).width); }

  // With each column repeated, to fill `width`.
  int value(int index, int64_t width) {
    if (const auto found = values_.find({index, width}); found != values_.end()) return found->second;
    int result = 0;
    if (is_constant(index)) {
      result = static_cast<int>(schedule_.values.size());
      schedule_.values.push_back({.width = width, .constant = index});
    } else if (is(index, "repeat")) {
      result = value(at(index).operands[0], width);
    } else if (width > at(index).width) {
      result = repeated(index, value(index), width);
    } else {
      result = compute(index);
    }
    return values_[{index, width}] = result;
  }

  int repeated(int index, int narrow, int64_t width) {
    const int64_t times = width / schedule_.values[narrow].width;
    return emit({.kind = Kind::kRepeat, .statement = index, .operands = {narrow}, .repeat = times}, width);
  }

  int compute(int index) {
    const Statement& s = at(index);
    const auto plain = [&](Kind kind) {
      Instruction instruction = {kind, index};
      for (const int operand : s.operands) instruction.operands.push_back(value(operand));
      return emit(instruction, s.width, kind != Kind::kSlice);
    };
    switch (s.kind()) {
      case StepKind::kRows:
        return emit({Kind::kRead, index}, s.width, copies_inputs_);
      case StepKind::kLookup:
        return emit({Kind::kLookup, index}, s.width, copies_inputs_);
      case StepKind::kSlice: {
        const int result = plain(Kind::kSlice);
        schedule_.values[result].part_of = value(s.operands[0]);
        return result;
      }
      case StepKind::kConcat:
        return plain(Kind::kConcat);
      case StepKind::kLayerNorm:
        return plain(Kind::kLayerNorm);
      case StepKind::kBatchNorm:
        return plain(Kind::kBatchNorm);
      case StepKind::kSum:
        return sum(index);
      default:
        return ends_a_layer(index) ? layer(index) : elementwise(index);
    }
  }

  int sum(int index) {
    const int whole = at(index).operands[0];
    Instruction instruction = {Kind::kSum, index};
    for (const int factor : is_inner(whole, "Mul") ? at(whole).operands : std::vector{whole}) {
      instruction.operands.push_back(value(factor, at(whole).width));
    }
    return emit(instruction, at(index).width);
  }

  // The statement whose columns `index` repeats.
  int unrepeated(int index) const {
    while (is(index, "repeat")) index = at(index).operands[0];
    return index;
  }

  // Whether a step of two operands can take a narrow last one as it is.
  bool can_broadcast(int64_t narrow, int64_t width) const {
    return narrow < width && (narrow == 1 || width / narrow % lanes_ == 0);
  }

  int elementwise(int index) {
    const Statement& s = at(index);
    std::vector<int> operands = s.operands;
    const auto is_broadcast = [&](int operand) {
      const int source = unrepeated(operand);
      return operands.size() == 2 && !is_constant(source) && can_broadcast(at(source).width, s.width);
    };
    if ((is(index, "Add") || is(index, "Mul")) && is_broadcast(operands[0])) std::swap(operands[0], operands[1]);
    Instruction instruction = {.kind = Kind::kElementwise, .statement = index, .formula = s.step->formula};
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool stays_narrow = i == 1 && is_broadcast(operands[i]);
      if (stays_narrow) instruction.repeat = s.width / at(unrepeated(operands[i])).width;
      instruction.operands.push_back(stays_narrow ? value(unrepeated(operands[i])) : value(operands[i], s.width));
    }
    return emit(instruction, s.width);
  }

  // The operand of a Relu or an Add that a dense layer leads to, if there is one.
  int layer_before(int index) const {
    if (!is(index, "Relu") && !is(index, "Add")) return -1;
    for (const int operand : at(index).operands) {
      if (at(operand).width != at(index).width) continue;
      if (is_inner(operand, "dense") || (is_inner(operand, "Add") && layer_before(operand) >= 0)) return operand;
    }
    return -1;
  }
  bool ends_a_layer(int index) const { return is(index, "dense") || layer_before(index) >= 0; }

  int layer(int last) {
    Instruction instruction = {.kind = Kind::kDense, .statement = last, .clamps = is(last, "Relu")};
    std::vector<int> addends;
    int index = last;
    for (int before; (before = layer_before(index)) >= 0; index = before) {
      if (is(index, "Add")) addends.push_back(at(index).operands[at(index).operands[0] == before]);
    }
    std::ranges::reverse(addends);
    for (const int addend : addends) instruction.operands.push_back(value(addend, at(last).width));
    const int input = at(index).operands[0];
    int64_t first_row = 0;
    for (const int piece : is(input, "concat") ? at(input).operands : std::vector{input}) {
      const DensePart part = part_for(piece, at(index).operands[1], first_row);
      instruction.parts.push_back(static_cast<int>(schedule_.parts.size()));
      schedule_.parts.push_back(part);
      first_row += at(piece).width;
    }
    return emit(instruction, at(last).width);
  }

  DensePart part_for(int piece, int matrix, int64_t first_row) {
    DensePart part = {value(piece), matrix, first_row};
    const std::vector<int> lookups = is(piece, "Sub") ? at(piece).operands : std::vector{piece};
    const auto is_in_table = [&](int i) { return is(i, "lookup") && at(i).operands[0] == at(lookups[0]).operands[0]; };
    if (std::ranges::all_of(lookups, is_in_table)) {
      part.table = at(lookups[0]).operands[0], part.ids = at(lookups[0]).operands[1];
      if (lookups.size() == 2) part.minus_ids = at(lookups[1]).operands[1];
    }
    return part;
  }

  int64_t carry(int64_t size) { return std::exchange(schedule_.carried_size, schedule_.carried_size + round_up(size, lanes_)); }

  void add_output(int index) {
    const Statement& s = at(index);
    Instruction sink = {s.kind() == StepKind::kWrite ? Kind::kWrite : Kind::kReduce, index};
    sink.operands = {value(s.operands[0])};
    if (s.kind() == StepKind::kSoftmaxSum) {
      const int64_t heads = program_.operand(s, 0).width;
      const int values = value(s.operands[1]);
      // The sink's carried totals are followed by its divisors, and by the powers' own three rows.
      sink.carried = carry(s.width + 3 * heads);
      const int powers = emit({.kind = Kind::kPowers, .statement = index, .operands = sink.operands,
                               .carried = sink.carried + s.width + heads}, heads);
      const bool stays_narrow = heads == s.width || can_broadcast(heads, s.width);
      const int weights = stays_narrow ? powers : repeated(index, powers, s.width);
      const int multiply = std::ranges::find(program_steps(), "Mul", &StepInfo::name)->formula;
      sink.operands = {emit({.kind = Kind::kElementwise, .statement = index, .operands = {values, weights},
                             .repeat = stays_narrow ? s.width / heads : 1, .formula = multiply}, s.width), powers};
    } else if (s.kind() == StepKind::kReduce) {
      sink.carried = carry(s.width);
    }
    schedule_.instructions.push_back(sink);
  }

  template <class Visit>
  void for_each_operand(const Instruction& instruction, Visit visit) const {
    for (const int operand : instruction.operands) visit(operand, -1);
    for (const int part : instruction.parts) visit(schedule_.parts[part].value, part);
  }

  void mark_parts_own() {
    std::vector<std::vector<int>> readers(schedule_.values.size());
    for (auto i = schedule_.instructions.rbegin(); i != schedule_.instructions.rend(); ++i) {
      if (i->result >= 0 && !std::ranges::count(readers[i->result], -1)) i->only_for = readers[i->result];
      for_each_operand(*i, [&](int operand, int part) {
        const bool is_passed_on = part < 0 && !i->only_for.empty() && i->kind == Kind::kElementwise &&
                                  schedule_.parts[i->only_for[0]].minus_ids >= 0;
        if (is_passed_on) {
          readers[operand].insert(readers[operand].end(), i->only_for.begin(), i->only_for.end());
        } else {
          readers[operand].push_back(part >= 0 && schedule_.parts[part].table >= 0 ? part : -1);
        }
      });
    }
  }

  int owner_of(int value) const {
    while (schedule_.values[value].part_of >= 0) value = schedule_.values[value].part_of;
    return value;
  }

  // A value takes the room of a dead one of its width, which is likely to be in the cache.
  void give_room() {
    std::vector<TileValue>& values = schedule_.values;
    std::vector<const Instruction*> last_reader(values.size());
    for (const Instruction& instruction : schedule_.instructions) {
      for_each_operand(instruction, [&](int operand, int) { last_reader[owner_of(operand)] = &instruction; });
    }
    std::map<int64_t, std::vector<int64_t>> free;
    for (const Instruction& instruction : schedule_.instructions) {
      const auto release = [&](int operand, int) {
        const int owner = owner_of(operand);
        if (values[owner].room < 0 || last_reader[owner] != &instruction) return;
        free[values[owner].width].push_back(values[owner].room);
        last_reader[owner] = nullptr;
      };
      const auto is_whole = [&](int operand) { return values[operand].part_of < 0; };
      const bool works_in_place = (instruction.kind == Kind::kElementwise || instruction.kind == Kind::kLayerNorm) &&
                                  std::ranges::all_of(instruction.operands, is_whole);
      if (works_in_place) for_each_operand(instruction, release);
      if (instruction.result >= 0 && values[instruction.result].room >= 0) {
        TileValue& result = values[instruction.result];
        std::vector<int64_t>& rooms = free[result.width];
        if (rooms.empty()) rooms.push_back(std::exchange(schedule_.room_width, schedule_.room_width + result.width));
        result.room = rooms.back();
        rooms.pop_back();
      }
      for_each_operand(instruction, release);
    }
  }

  const Program& program_;
  int lanes_;
  bool copies_inputs_;
  std::vector<int> uses_, depths_ = std::vector<int>(uses_.size());
  std::vector<bool> is_needed_ = std::vector<bool>(uses_.size());
  std::map<std::pair<int, int64_t>, int> values_;
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Program& program, int lanes, bool copies_inputs) {
  return Scheduler(program, lanes, copies_inputs).run();
}

}  // namespace ort_ext
