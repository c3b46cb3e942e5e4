#include "ops/program.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <span>
#include <utility>

#include "math/primitives.h"

namespace ort_ext {
namespace {

ORT_EXT_USE_SCALAR_PRIMITIVES;
// clang-format off
#include "math/functions.inl"
#include "math/reducers.inl"
#include "math/activations.inl"
#include "math/steps.inl"
// clang-format on

using enum StepKind;

std::vector<StepInfo> all_steps() {
  std::vector<StepInfo> steps = {
      {"rows", kRows, "", {"width"}},
      {"table", kTable, "", {"width"}},
      {"ids", kIds, ""},
      {"id_rows", kIdRows, "", {"width"}},
      {"count", kCount, ""},
      {"vector", kVector, "", {"width"}},
      {"matrix", kMatrix, "", {"rows", "columns"}},
      {"transposed_matrix", kTransposedMatrix, "", {"rows", "columns"}},
      {"number", kNumber, "", {"value"}},
      {"column", kColumn, "r", {"place"}},
      {"group", kGroup, "ic"},
      {"unsigned_group", kUnsignedGroup, "ic"},
      {"lookup", kLookup, "ti"},
      {"slice", kSlice, "v", {"begin", "end"}},
      {"concat", kConcat, "v+"},
      {"repeat", kRepeat, "v", {"times"}},
      {"take", kTake, "v", {"first", "count", "stride"}},
      {"einsum", kEinsum, "vv", {"first", "second", "result"}},
      {"dense", kDense, "vm"},
      {"layer_norm", kLayerNorm, "vuu", {"epsilon"}},
      {"batch_norm", kBatchNorm, "vuuuu", {"epsilon"}},
      {"sum", kSum, "v", {"size"}},
      {"max", kMax, "v", {"size"}},
      {"write", kWrite, "v"},
      {"segment_sum", kReduce, "vg", {}, -1, Reduction::kSum},
      {"segment_mean", kReduce, "vg", {}, -1, Reduction::kMean},
      {"segment_min", kReduce, "vg", {}, -1, Reduction::kMin},
      {"segment_max", kReduce, "vg", {}, -1, Reduction::kMax},
      {"scatter_sum", kReduce, "vgt", {}, -1, Reduction::kSum},
      {"scatter_min", kReduce, "vgt", {}, -1, Reduction::kMin},
      {"scatter_max", kReduce, "vgt", {}, -1, Reduction::kMax},
      {"segment_softmax_sum", kSoftmaxSum, "vvg"},
  };
  int formula = 0;
  for_each_step([&]<class Step>(Step) {
    steps.push_back({Step::kName, kElementwise, std::string_view("vvv", Step::kOperands)});
    if (*Step::kAttribute) steps.back().numbers = {Step::kAttribute};
    steps.back().formula = formula++;
    steps.back().can_follow_add = kCanFollowAdd<Step>;
  });
  return steps;
}

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r");
  if (first == text.npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r") + 1 - first);
}

// Removes and returns all that comes before `separator`, which is removed too.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return trimmed(taken);
}

bool is_name(std::string_view text) {
  const auto is_letter = [](char c) { return c == '_' || ((c | 32) >= 'a' && (c | 32) <= 'z'); };
  return !text.empty() && is_letter(text[0]) &&
         std::ranges::all_of(text, [&](char c) { return is_letter(c) || (c >= '0' && c <= '9'); });
}

std::string quoted(std::string_view text) {
  return concat("'", printable(text.substr(0, 40)), "'");
}

// The letter of StepInfo::operands that a statement's result stands for.
char letter_of(StepKind kind) {
  if (kind == kMatrix || kind == kTransposedMatrix) return 'm';
  if (kind == kGroup || kind == kUnsignedGroup) return 'g';
  return kind == kTable                    ? 't'
         : kind == kIds || kind == kColumn ? 'i'
         : kind == kIdRows                 ? 'r'
         : kind == kCount                  ? 'c'
         : kind == kVector                 ? 'u'
                                           : 'v';
}

std::string_view meaning_of(char letter) {
  constexpr std::string_view kMeanings[] = {"a value",  "a table",  "ids",     "a count",
                                            "a matrix", "a vector", "a group", "rows of ids"};
  return kMeanings[std::string_view("vticmugr").find(letter)];
}

int64_t whole(const Statement& s, size_t index, int64_t lowest, int64_t highest) {
  const double number = s.numbers[index];
  if (!(number >= lowest && number <= highest) || number != std::floor(number)) {
    fail(s.step->numbers[index % s.step->numbers.size()], " must be a whole number in [", lowest,
         ", ", highest, "]");
  }
  return static_cast<int64_t>(number);
}

class Parser {
 public:
  Program program;

  void read(std::string_view line) {
    if (std::ssize(program.statements) == kMaxStatements) {
      fail("a program may have at most ", kMaxStatements, " steps");
    }
    const bool is_named = line.find('=') != line.npos;
    Statement s = {std::string(is_named ? take_until(line, '=') : ""), nullptr};
    if (line.find('(') == line.npos || !line.ends_with(')')) fail("it must read name = step(...)");
    line.remove_suffix(1);
    const std::string_view step = take_until(line, '(');
    const auto found = std::ranges::find(program_steps(), step, &StepInfo::name);
    if (found == program_steps().end()) refuse_unknown(step);
    if (line.find('(') != line.npos) fail("steps do not nest; give each a line of its own");
    s.step = &*found;
    if (is_named == s.step->makes_output()) {
      fail(step,
           is_named ? " makes an output, which takes no name" : " needs a name for its result");
    }
    read_arguments(trimmed(line), s);
    s.width = width_of(s);
    if (s.kind() != kVector) check_limits(s);
    add(std::move(s), is_named);
  }

 private:
  [[noreturn]] static void refuse_unknown(std::string_view step) {
    const auto lower = [](unsigned char letter) { return std::tolower(letter); };
    for (const StepInfo& known : program_steps()) {
      if (std::ranges::equal(step, known.name, {}, lower, lower))
        fail("there is no step ", quoted(step), "; write ", quoted(known.name));
    }
    fail("there is no step ", quoted(step), "; the model may need a newer ort-ext");
  }

  void check_limits(const Statement& s) {
    if (s.width > kMaxRowWidth) fail("a row may have at most ", kMaxRowWidth, " columns");
    if ((total_width_ += s.width * std::max<size_t>(s.operands.size(), 1)) > kMaxTotalWidth) {
      fail("all rows together may have at most ", kMaxTotalWidth, " columns");
    }
    if (s.kind() != kEinsum) return;
    total_terms_ += einsum_size(s) / std::min<int64_t>(einsum_strip(program, s), 64);
    if (total_terms_ > kMaxEinsumTerms)
      fail("all einsums together may have at most ", kMaxEinsumTerms, " terms");
  }

  void read_arguments(std::string_view text, Statement& s) const {
    std::vector<std::string_view> arguments;
    while (!text.empty()) arguments.push_back(take_until(text, ','));
    std::string letters(s.step->operands);
    if (letters.ends_with('+')) letters.assign(std::max<size_t>(arguments.size(), 1), 'v');
    const size_t sets =
        s.kind() == kTake ? std::clamp<size_t>(arguments.size() / 3, 1, kMaxColumnRuns) : 1;
    if (const size_t wanted = letters.size() + sets * s.step->numbers.size();
        arguments.size() != wanted) {
      fail(s.step->name, " takes ", wanted, " arguments, not ", arguments.size(),
           s.kind() == kEinsum ? ", as in einsum(x, y, k3, k3c64, c64)" : "");
    }
    for (size_t i = 0; i < letters.size(); ++i) {
      const auto found = names_.find(arguments[i]);
      if (found == names_.end()) {
        const bool is_number = arguments[i].find_first_of("-.0123456789") == 0;
        fail("no earlier line defines ", quoted(arguments[i]),
             is_number ? "; a constant needs a line of its own, such as half = number(0.5)" : "");
      }
      const char letter = letter_of(program.statements[found->second].kind());
      if (letter != letters[i] && !(letter == 'u' && letters[i] == 'v')) {
        fail(quoted(arguments[i]), " is ", meaning_of(letter), ", but must be ",
             meaning_of(letters[i]));
      }
      s.operands.push_back(found->second);
    }
    if (s.kind() == kEinsum)
      return void(s.numbers = read_subscripts(std::span(arguments).last<3>()));
    for (const std::string_view given : std::span(arguments).subspan(letters.size())) {
      const auto [end, error] =
          std::from_chars(given.data(), given.data() + given.size(), s.numbers.emplace_back());
      if (error != std::errc() || end != given.data() + given.size())
        fail(quoted(given), " is not a number");
    }
  }

  int64_t width_of(Statement& s) const {
    const auto width = [&](size_t i) { return program.operand(s, i).width; };
    const auto require_width = [&](size_t i, int64_t wanted) {
      if (width(i) == wanted) return;
      fail(quoted(program.operand(s, i).name), " has ", width(i), " columns, but must have ",
           wanted);
    };
    const auto require_multiple = [&](size_t i, int64_t divisor) {
      if (width(i) % divisor == 0) return;
      fail(quoted(program.operand(s, i).name), " has ", width(i),
           " columns, but must have a multiple of ", divisor);
    };
    int64_t result = 0;
    switch (s.kind()) {
      case kRows:
      case kIdRows:
      case kTable:
        return whole(s, 0, 1, kMaxRowWidth);
      case kVector:
        return whole(s, 0, 1, kMaxEinsumSize);
      case kMatrix:
      case kTransposedMatrix:
        s.depth = whole(s, s.kind() == kMatrix ? 0 : 1, 1, kMaxRowWidth);
        return whole(s, s.kind() == kMatrix ? 1 : 0, 1, kMaxRowWidth);
      case kColumn:
        whole(s, 0, 0, (s.depth = width(0)) - 1);
        s.port = program.operand(s, 0).port;
        return 1;
      case kGroup:
      case kUnsignedGroup:
        if (program.operand(s, 0).kind() != kIds) fail("a group needs ids(), and not a column");
        return 1;
      case kIds:
      case kCount:
      case kNumber:
        return 1;
      case kSlice:
        result = whole(s, 0, 0, width(0) - 1);
        return whole(s, 1, result + 1, width(0)) - result;
      case kConcat:
        for (size_t i = 0; i < s.operands.size(); ++i) result += width(i);
        return result;
      case kRepeat:
        return width(0) * whole(s, 0, 1, kMaxRowWidth);
      case kElementwise:
        for (size_t i = 0; i < s.operands.size(); ++i) result = std::max(result, width(i));
        for (size_t i = 0; i < s.operands.size(); ++i) require_width(i, width(i) == 1 ? 1 : result);
        return result;
      case kTake:
        for (size_t i = 0; i < s.numbers.size(); i += 3) {
          const int64_t first = whole(s, i, 0, width(0) - 1),
                        count = whole(s, i + 1, 1, kMaxRowWidth);
          s.runs.push_back({first, count, whole(s, i + 2, 0, kMaxRowWidth)});
          const int64_t last = first + (count - 1) * s.runs.back().stride;
          if (last >= width(0)) fail("it takes column ", last, ", but the last is ", width(0) - 1);
          result += count;
        }
        return result;
      case kEinsum:
        require_width(0, einsum_size(s, 0)), require_width(1, einsum_size(s, 1));
        return einsum_size(s, 2);
      case kDense:
        require_multiple(0, program.operand(s, 1).depth);
        return width(0) / program.operand(s, 1).depth * width(1);
      case kLayerNorm:
      case kBatchNorm:
        for (size_t i = 1; i < s.operands.size(); ++i) require_width(i, width(0));
        return width(0);
      case kReduce:
        if (s.operands.size() > 2) require_width(2, width(0));
        return width(0);
      case kSum:
      case kMax:
        require_multiple(0, result = whole(s, 0, 1, width(0)));
        return width(0) / result;
      case kSoftmaxSum:
        require_multiple(1, width(0));
        return width(1);
      default:
        return width(0);
    }
  }

  void add(Statement s, bool is_named) {
    const int index = static_cast<int>(program.statements.size());
    if (is_named && !is_name(s.name)) fail(quoted(s.name), " is not a name");
    if (is_named && !names_.emplace(s.name, index).second)
      fail(quoted(s.name), " is defined twice");
    if (letter_of(s.kind()) == 'g' && std::exchange(program.group, index) >= 0) {
      fail("a program may have only one group");
    }
    if (s.step->takes_input() || s.step->makes_output()) {
      std::vector<int>& ports = s.step->takes_input() ? program.inputs : program.outputs;
      s.port = static_cast<int>(ports.size());
      if (s.kind() == kCount && std::exchange(has_count_, true))
        fail("a program may have only one count");
      if (s.step->takes_input() && s.port > 0)
        s.port = s.kind() == kCount ? 1 : s.port + !has_count_;
      ports.push_back(index);
    }
    program.statements.push_back(std::move(s));
  }

  std::map<std::string, int, std::less<>> names_;
  bool has_count_ = false;
  int64_t total_width_ = 0, total_terms_ = 0;
};

}  // namespace

const std::vector<StepInfo>& program_steps() {
  static const auto& steps = *new std::vector(all_steps());
  return steps;
}

Program parse_program(std::string_view text) {
  if (std::ssize(text) > kMaxProgramBytes) {
    fail("program has ", text.size(), " bytes, but may have at most ", kMaxProgramBytes);
  }
  Parser parser;
  for (int number = 1; !text.empty(); ++number) {
    std::string_view line = take_until(text, '\n');
    try {
      if (const std::string_view code = take_until(line, '#'); !code.empty()) parser.read(code);
    } catch (const Error& error) {
      fail("program, line ", number, ": ", error.what());
    }
  }
  const Program& program = parser.program;
  if (program.outputs.empty()) fail("program makes no output");
  if (std::ranges::none_of(program.inputs,
                           [&](int i) { return program.statements[i].has_a_row_each(); })) {
    fail("program takes neither rows nor ids, so it has no number of rows");
  }
  if (program.statements[program.inputs[0]].takes_integers()) {
    fail("program must take floats as its first input, which gives it its type");
  }
  return std::move(parser.program);
}

}  // namespace ort_ext
