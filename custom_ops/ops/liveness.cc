#include "ops/liveness.h"

#include <algorithm>
#include <map>
#include <utility>

namespace ort_ext {
namespace {

using Kind = Instruction::Kind;

template <class Visit>
void for_each_operand(const Schedule& schedule, const Instruction& instruction, Visit visit) {
  for (const int operand : instruction.operands) visit(operand, -1);
  for (const int part : instruction.parts) visit(schedule.parts[part].value, part);
}

int owner_of(const Schedule& schedule, int value) {
  while (schedule.values[value].part_of >= 0) value = schedule.values[value].part_of;
  return value;
}

}  // namespace

void mark_parts_own(Schedule& schedule) {
  std::vector<std::vector<int>> readers(schedule.values.size());
  for (auto i = schedule.instructions.rbegin(); i != schedule.instructions.rend(); ++i) {
    if (i->result >= 0 && i->kind != Kind::kReduce && !std::ranges::count(readers[i->result], -1))
      i->only_for = readers[i->result];
    for_each_operand(schedule, *i, [&](int operand, int part) {
      const bool is_passed_on = part < 0 && !i->only_for.empty() && i->kind == Kind::kElementwise &&
                                schedule.parts[i->only_for[0]].minus_ids >= 0;
      if (is_passed_on) {
        readers[operand].insert(readers[operand].end(), i->only_for.begin(), i->only_for.end());
      } else {
        readers[operand].push_back(part >= 0 && schedule.parts[part].table >= 0 ? part : -1);
      }
    });
  }
}

// A value takes the room of a dead one of its width, which is likely to be in the cache.
void give_room(Schedule& schedule) {
  std::vector<TileValue>& values = schedule.values;
  std::vector<const Instruction*> last_reader(values.size());
  for (const Instruction& instruction : schedule.instructions) {
    for_each_operand(schedule, instruction, [&](int operand, int) {
      last_reader[owner_of(schedule, operand)] = &instruction;
    });
  }
  std::map<int64_t, std::vector<int64_t>> free;
  for (const Instruction& instruction : schedule.instructions) {
    const auto release = [&](int operand, int) {
      const int owner = owner_of(schedule, operand);
      if (values[owner].room < 0 || last_reader[owner] != &instruction) return;
      free[values[owner].width].push_back(values[owner].room);
      last_reader[owner] = nullptr;
    };
    const auto is_whole = [&](int operand) { return values[operand].part_of < 0; };
    const bool works_in_place =
        (instruction.kind == Kind::kElementwise || instruction.kind == Kind::kLayerNorm) &&
        std::ranges::all_of(instruction.operands, is_whole);
    if (works_in_place) for_each_operand(schedule, instruction, release);
    for (const int made : {instruction.result, instruction.spare}) {
      if (made < 0 || values[made].room < 0) continue;
      std::vector<int64_t>& rooms = free[values[made].width];
      if (rooms.empty())
        rooms.push_back(
            std::exchange(schedule.room_width, schedule.room_width + values[made].width));
      values[made].room = rooms.back();
      rooms.pop_back();
    }
    for_each_operand(schedule, instruction, release);
    for (const int made : {instruction.result, instruction.spare}) {
      if (made < 0 || values[made].room < 0) continue;
      const bool is_read = made == instruction.result && instruction.kind != Kind::kReduce;
      if (!is_read) free[values[made].width].push_back(values[made].room);
    }
  }
}

}  // namespace ort_ext
