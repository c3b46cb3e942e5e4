#include "ops/schedule.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops/liveness.h"

namespace ort_ext {
namespace {

using Kind = Instruction::Kind;

class Scheduler {
 public:
  Scheduler(const Program& program, int lanes, bool copies_inputs)
      : program_(program),
        lanes_(lanes),
        copies_inputs_(copies_inputs),
        uses_(program.statements.size()) {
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
      is_scaled_[index] = scaled_layer_in(index) >= 0;
      if (at(index).step->makes_output()) {
        add_output(index);
      } else if (is_needed_[index] && depth_of(index) >= kDeepest) {
        value(index);
        depths_[index] = 0;
      }
    }
    mark_parts_own(schedule_);
    give_room(schedule_);
    return std::move(schedule_);
  }

 private:
  static constexpr int kDeepest = 32;
  // A layer reads its parts again for each few columns. More lie on too many pages for the TLB.
  static constexpr size_t kMostParts = 12;

  const Statement& at(int index) const { return program_.statements[index]; }
  bool is(int index, std::string_view step) const { return at(index).step->name == step; }
  bool is_constant(int index) const { return is(index, "vector") || is(index, "number"); }
  // Whether its one reader may do its work too.
  bool is_inner(int index, std::string_view step) const {
    return is(index, step) && uses_[index] == 1 && !values_.contains({index, at(index).width});
  }

  int depth_of(int index) {
    for (const int operand : at(index).operands)
      depths_[index] = std::max(depths_[index], depths_[operand] + 1);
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
    if (const auto found = values_.find({index, width}); found != values_.end())
      return found->second;
    int result = 0;
    if (is_constant(index)) {
      result = static_cast<int>(schedule_.values.size());
      schedule_.values.push_back({.width = width, .constant = index});
    } else if (is(index, "repeat")) {
      result = value(unrepeated(index), width);
    } else if (width > at(index).width) {
      result = repeated(index, value(index), width);
    } else {
      result = compute(index);
    }
    return values_[{index, width}] = result;
  }

  int repeated(int index, int narrow, int64_t width) {
    const int64_t times = width / schedule_.values[narrow].width;
    return emit({.kind = Kind::kRepeat, .statement = index, .operands = {narrow}, .repeat = times},
                width);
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
      case StepKind::kTake:
        return is_inner_dense(s.operands[0]) ? rearranged_layer(index) : plain(Kind::kTake);
      case StepKind::kLayerNorm:
        return plain(Kind::kLayerNorm);
      case StepKind::kBatchNorm:
        return plain(Kind::kBatchNorm);
      case StepKind::kMax:
        return plain(Kind::kMax);
      case StepKind::kSum:
        return sum(index);
      default:
        if (ends_a_layer(index) || scaled_layer_in(index) >= 0) return layer(index);
        if (std::optional<Products> found = products_for(index))
          return products(index, std::move(*found));
        return elementwise(index);
    }
  }

  std::optional<Products> products_for(int index) const {
    if (!is(index, "einsum") && !is(index, "Add") && !is(index, "Mul")) return std::nullopt;
    return as_products(program_, index, lanes_, [&](int inner) { return can_merge(inner); });
  }

  bool can_merge(int index) const {
    return is_inner(index, at(index).step->name) && !ends_a_layer(index) &&
           scaled_layer_in(index) < 0;
  }

  int products(int index, Products products) {
    Instruction instruction = {Kind::kProducts, index};
    std::vector<int>& operands = instruction.operands;
    for (ProductTerm& term : products.terms) {
      for (Factor& factor : std::span(term.factors).first(term.count)) {
        if (is_constant(factor.statement)) continue;
        const int operand = value(factor.statement);
        factor.operand = static_cast<int>(std::ranges::find(operands, operand) - operands.begin());
        if (factor.operand == std::ssize(operands)) operands.push_back(operand);
      }
    }
    instruction.products = static_cast<int>(schedule_.products.size());
    schedule_.products.push_back(std::move(products));
    return emit(instruction, at(index).width);
  }

  // Narrow rows that lie apart are first laid end to end, so that a vector can span several.
  int packed(int index, int64_t width) {
    const int found = value(index, width);
    const bool lies_apart = is(index, "slice") || (is(index, "lookup") && !copies_inputs_);
    if (width >= lanes_ || width > at(index).width || !lies_apart) return found;
    if (!packed_.contains(found))
      packed_[found] =
          emit({.kind = Kind::kConcat, .statement = index, .operands = {found}}, width);
    return packed_[found];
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

  struct Pair {
    std::vector<int> values;
    int64_t repeat = 1;
  };

  // The operands of an element-wise step, each at its full width but for a second that may not be.
  Pair operands_of(int index, int64_t narrowest_broadcast = 0) {
    const Statement& s = at(index);
    std::vector<int> operands = s.operands;
    const auto is_broadcast = [&](int operand) {
      const int source = unrepeated(operand);
      return operands.size() == 2 && !is_constant(source) && s.width >= narrowest_broadcast &&
             can_broadcast(at(source).width, s.width);
    };
    if ((is(index, "Add") || is(index, "Mul")) && is_broadcast(operands[0]))
      std::swap(operands[0], operands[1]);
    Pair pair;
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool stays_narrow = i == 1 && is_broadcast(operands[i]);
      if (stays_narrow) pair.repeat = s.width / at(unrepeated(operands[i])).width;
      pair.values.push_back(stays_narrow ? value(unrepeated(operands[i]))
                                         : packed(operands[i], s.width));
    }
    return pair;
  }

  int elementwise(int index) {
    const Statement& s = at(index);
    const int first = s.operands[0];
    const bool adds_first = s.step->can_follow_add && is(first, "Add") && can_merge(first);
    const auto [values, repeat] = operands_of(adds_first ? first : index, lanes_);
    return emit({.kind = Kind::kElementwise,
                 .statement = index,
                 .operands = values,
                 .repeat = repeat,
                 .formula = s.step->formula,
                 .adds_first = adds_first},
                s.width);
  }

  // Whether `index` is a dense layer or a sum with one, whose one reader may do its work too.
  bool is_inner_layer(int index, int64_t width) const {
    return at(index).width == width &&
           (is_inner_dense(index) || (is_inner(index, "Add") && ends_a_layer(index)));
  }

  // One that takes its rows in groups shares its work with no other.
  bool is_grouped(int dense) const {
    return program_.operand(at(dense), 1).width != at(dense).width;
  }
  bool is_inner_dense(int index) const { return is_inner(index, "dense") && !is_grouped(index); }

  bool ends_a_layer(int index) const {
    const auto is_layer = [&](int operand) { return is_inner_layer(operand, at(index).width); };
    if (!is(index, "Relu") && !is(index, "Add")) return is(index, "dense");
    return std::ranges::any_of(at(index).operands, is_layer);
  }

  // If `index` multiplies a layer by a value, or goes on from such a product by Add or Mul, this is
  // the place of the layer among its operands. Otherwise it is -1.
  int scaled_layer_in(int index) const {
    const Statement& s = at(index);
    for (int side = 0; side < 2 && (is(index, "Mul") || is(index, "Add")); ++side) {
      const int layer = s.operands[side], other = unrepeated(s.operands[!side]);
      const bool is_at_hand = !is(other, "concat") && !is(other, "take") &&
                              (at(other).width == s.width || at(other).width == 1);
      if (!is_at_hand || at(layer).width != s.width || s.width < lanes_) continue;
      if (is(index, "Mul") && is_inner_layer(layer, s.width)) return side;
      if (is_inner(layer, at(layer).step->name) && !ends_a_layer(layer) && is_scaled_[layer])
        return side;
    }
    return -1;
  }

  int layer(int last) {
    Instruction instruction = {.kind = Kind::kDense, .statement = last, .clamps = is(last, "Relu")};
    add_scaled_terms(last, instruction);
    return emit(instruction, at(last).width);
  }

  void add_scaled_terms(int index, Instruction& layer) {
    if (ends_a_layer(index)) return add_terms(index, layer);
    const int side = scaled_layer_in(index), other = at(index).operands[!side];
    add_scaled_terms(at(index).operands[side], layer);
    const bool multiplies = is(index, "Mul");
    layer.operands.push_back(multiplies ? value(unrepeated(other)) : value(other, at(index).width));
    layer.multiplies.resize(layer.operands.size());
    layer.multiplies.back() = multiplies;
  }

  // The columns are rearranged once, in the matrix.
  int rearranged_layer(int take) {
    const Statement& dense = program_.operand(at(take), 0);
    Instruction instruction = {Kind::kDense, take};
    add_part(value(dense.operands[0]), dense.operands[1], instruction);
    schedule_.parts.back().take = take;
    return emit(instruction, at(take).width);
  }

  // Adds the products and the addends that make up `index`, the innermost addends first.
  void add_terms(int index, Instruction& layer) {
    const Statement& s = at(index);
    if (is(index, "dense") && is_grouped(index))
      return add_part(value(s.operands[0]), s.operands[1], layer);
    if (is(index, "dense")) return add_products(s.operands[0], s.operands[1], layer);
    std::vector<int> addends;
    for (const int operand : s.operands) {
      is_inner_layer(operand, s.width) ? add_terms(operand, layer) : addends.push_back(operand);
    }
    for (const int addend : addends) layer.operands.push_back(value(addend, s.width));
  }

  void add_part(DensePart part, Instruction& layer) {
    layer.parts.push_back(static_cast<int>(schedule_.parts.size()));
    schedule_.parts.push_back(std::move(part));
  }

  void add_part(int input, int matrix, Instruction& layer) {
    add_part({input, {{matrix, 0}}, at(matrix).depth}, layer);
  }

  void add_products(int input, int matrix, Instruction& layer) {
    int64_t first_row = 0;
    const bool is_split = is(input, "concat") && at(input).operands.size() <= kMostParts;
    for (const int piece : is_split ? at(input).operands : std::vector{input}) {
      const DensePart part =
          part_for(piece, {matrix, std::exchange(first_row, first_row + at(piece).width)});
      const auto is_same = [&](int other) { return schedule_.parts[other].value == part.value; };
      if (const auto same = std::ranges::find_if(layer.parts, is_same); same != layer.parts.end()) {
        schedule_.parts[*same].matrices.push_back(part.matrices[0]);
      } else {
        add_part(part, layer);
      }
    }
  }

  DensePart part_for(int piece, MatrixRows matrix) {
    DensePart part = {value(piece), {matrix}, at(piece).width};
    const std::vector<int> lookups = is(piece, "Sub") ? at(piece).operands : std::vector{piece};
    const auto is_in_table = [&](int i) {
      return is(i, "lookup") && at(i).operands[0] == at(lookups[0]).operands[0];
    };
    if (std::ranges::all_of(lookups, is_in_table)) {
      part.table = at(lookups[0]).operands[0], part.ids = at(lookups[0]).operands[1];
      if (lookups.size() == 2) part.minus_ids = at(lookups[1]).operands[1];
    }
    return part;
  }

  int spare(int64_t width) {
    schedule_.values.push_back({width, 0});
    return static_cast<int>(schedule_.values.size()) - 1;
  }

  void add_output(int index) {
    const Statement& s = at(index);
    if (s.kind() != StepKind::kWrite) return add_reduction(index);
    const int rows = value(s.operands[0]);
    schedule_.values[rows].output = s.port;
    schedule_.instructions.push_back(
        {.kind = Kind::kWrite, .statement = index, .operands = {rows}});
  }

  // The dense layer that `index` is, or adds a bias to, if nothing else needs either.
  int last_layer(int index) const {
    if (!is_inner(index, "Add")) return is_inner_dense(index) ? index : -1;
    const int layer = at(index).operands[0];
    const bool is_whole = at(layer).width == at(index).width && is_inner_dense(layer);
    return is_whole && is_constant(at(index).operands[1]) ? layer : -1;
  }

  // A sum or mean of a dense layer is that layer on the sum or mean. It then runs once for each
  // segment that has rows, which is never more often than for each row.
  bool reduce_before_layer(int messages, Instruction& sink) {
    int weights = -1;
    if (is_inner(messages, "Mul") && !is(sink.statement, "segment_mean")) {
      const std::vector<int>& factors = at(messages).operands;
      const bool is_swapped = last_layer(factors[0]) < 0;
      weights = unrepeated(factors[!is_swapped]), messages = factors[is_swapped];
      if (at(weights).width != 1 || at(messages).width != at(sink.statement).width) return false;
    }
    const int layer = last_layer(messages);
    if (layer < 0) return false;
    sink.operands = {value(at(layer).operands[0])};
    if (weights >= 0) sink.operands.push_back(value(weights));
    if (layer != messages) sink.bias = value(at(messages).operands[1], at(layer).width);
    sink.spare = spare(at(layer).width);
    add_part(sink.operands[0], at(layer).operands[1], sink);
    return true;
  }

  // A sum of products goes on over the rows of a segment, and so stores one row for all of them.
  bool sum_products(int messages, Instruction& sink) {
    if (at(sink.statement).step->reduction != Reduction::kSum || !can_merge(messages)) return false;
    std::optional<Products> found = products_for(messages);
    if (!found) return false;
    sink.operands = {products(messages, std::move(*found))};
    return sink.by_run = schedule_.instructions.back().by_run = true;
  }

  void add_reduction(int index) {
    const Statement& s = at(index);
    const int first = s.operands[0];
    const bool is_linear =
        s.step->reduction == Reduction::kSum || s.step->reduction == Reduction::kMean;
    const int64_t heads = s.kind() == StepKind::kSoftmaxSum ? at(first).width : 0;
    Instruction sink = {
        .kind = Kind::kReduce, .statement = index, .carried = schedule_.carried_size};
    if (heads > 0) {
      const int scores = value(first), values = value(s.operands[1]);
      const int weights = emit({.kind = Kind::kSoftmax,
                                .statement = index,
                                .operands = {scores},
                                .carried = sink.carried + s.width + 1,
                                .spare = spare(heads)},
                               heads);
      const bool stays_narrow = heads == s.width || can_broadcast(heads, s.width);
      sink.operands = {values, stays_narrow ? weights : repeated(index, weights, s.width)};
    } else if (!(is_linear && reduce_before_layer(first, sink)) && !sum_products(first, sink)) {
      sink.operands = is_linear && is_inner(first, "Mul") ? operands_of(first).values
                                                          : std::vector{value(first)};
    }
    // It carries its totals, their share of the bias, and three rows for a softmax.
    const int64_t width = schedule_.values[sink.operands[0]].width;
    schedule_.carried_size += round_up(width + 1 + 3 * heads, lanes_);
    emit(sink, width);
  }

  const Program& program_;
  int lanes_;
  bool copies_inputs_;
  std::vector<int> uses_, depths_ = std::vector<int>(uses_.size());
  std::vector<bool> is_needed_ = std::vector<bool>(uses_.size()), is_scaled_ = is_needed_;
  std::map<std::pair<int, int64_t>, int> values_;
  std::map<int, int> packed_;
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Program& program, int lanes, bool copies_inputs) {
  return Scheduler(program, lanes, copies_inputs).run();
}

}  // namespace ort_ext
