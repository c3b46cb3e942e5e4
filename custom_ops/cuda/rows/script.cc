#include "cuda/rows/script.h"

#include <bit>
#include <map>
#include <utility>

#include "cuda/stream.h"

namespace ort_ext::cuda {
namespace {

using enum StepKind;

bool lies_in_the_tile(const Statement& s) {
  return s.kind() == kRows || s.kind() == kNumber ||
         (s.kind() >= kLookup && !s.step->makes_output());
}

// Gives each value the first gap among those that are still to be read.
int give_room(const Program& program, std::vector<Step>& steps) {
  const int count = static_cast<int>(steps.size());
  std::vector<int> last_reader(count);
  for (int i = 0; i < count; ++i) {
    for (const int operand : program.statements[i].operands) last_reader[operand] = i;
  }
  std::map<int, int> live;  // By place.
  int most = 0;
  for (int i = 0; i < count; ++i) {
    if (!lies_in_the_tile(program.statements[i])) continue;
    std::erase_if(live, [&](const auto& value) { return last_reader[value.second] < i; });
    int place = 0;
    for (const auto& [start, other] : live) {
      if (start - place >= steps[i].width) break;
      place = start + steps[other].width;
    }
    live[steps[i].room = place] = i;
    most = std::max(most, place + steps[i].width);
  }
  return most;
}

}  // namespace

Script::Script(std::string_view text) : program(parse_program(text)) {
  for (const Statement& s : program.statements) {
    Step step = {};
    step.kind = s.kind(), step.formula = s.step->formula, step.reduction = s.step->reduction;
    step.is_work = lies_in_the_tile(s) || s.step->makes_output();
    step.number = s.numbers.empty() ? 0 : s.numbers[0];
    step.width = static_cast<int>(s.width);
    step.column_bits = std::bit_width(static_cast<unsigned>(std::min(step.width, kBlock) - 1));
    step.first_detail = static_cast<int>(details.size()),
    step.operands = static_cast<int>(s.operands.size());
    details.insert(details.end(), s.operands.begin(), s.operands.end());
    if (s.depth > 0) details.push_back(static_cast<int>(s.depth));
    if (s.kind() == kSlice || s.kind() == kRepeat || s.kind() == kTake || s.kind() == kEinsum) {
      for (const double number : s.numbers) details.push_back(static_cast<int>(number));
    }
    step.details = static_cast<int>(details.size()) - step.first_detail;
    if (s.kind() > kWrite) step.room = std::exchange(carried, carried + step.width);
    steps.push_back(step);
  }
  room = give_room(program, steps);
}

}  // namespace ort_ext::cuda
