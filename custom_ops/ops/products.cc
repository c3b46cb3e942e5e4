#include "ops/products.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace ort_ext {
namespace {

using enum StepKind;

// An operand of an einsum that is read more often than this is better computed once.
constexpr int64_t kMostRereads = 4;

class Expander {
 public:
  Expander(const Program& program, const std::function<bool(int)>& is_inner)
      : program_(program), is_inner_(is_inner) {}

  std::optional<Products> run(int index, int lanes) {
    const bool is_einsum = at(index).kind() == kEinsum;
    size_ = strip_of(index);
    if (size_ < 2 * lanes) {
      if (!is_einsum) return std::nullopt;
      size_ = own_strip(index);
    }
    if (!is_einsum &&
        std::ranges::none_of(at(index).operands, [&](int x) { return saves_a_pass(x); })) {
      return std::nullopt;
    }
    Products products = {size_, {}, {}};
    for (int64_t column = 0; column < at(index).width; column += size_) {
      open({index, column, 1}, products.terms);
      products.ends.push_back(products.terms.size());
    }
    return products;
  }

 private:
  const Statement& at(int index) const { return program_.statements[index]; }
  bool is(int index, std::string_view step) const { return at(index).step->name == step; }
  bool is_constant(int index) const { return is(index, "vector") || is(index, "number"); }
  bool can_open(int index) const {
    return (is(index, "Add") || is(index, "Mul") || is(index, "einsum")) && is_inner_(index);
  }
  bool saves_a_pass(int index) const {
    return can_open(index) || is(index, "concat") || is(index, "take");
  }

  int64_t own_strip(int index) const { return einsum_strip(program_, at(index)); }

  // The widest strips that cross no seam. Shared statements are looked into only once.
  int64_t strip_of(int index) const {
    const Statement& s = at(index);
    if (strips_[index] > 0) return strips_[index];
    int64_t strip = s.kind() == kEinsum ? own_strip(index) : s.width;
    const auto also = [&](int operand) {
      const bool is_closed = !can_open(operand) &&
                             (at(operand).kind() == kEinsum || at(operand).kind() == kElementwise);
      strip = std::gcd(strip, is_closed ? at(operand).width : strip_of(operand));
    };
    if (s.kind() == kEinsum) {
      for (int side = 0; side < 2; ++side) {
        if (einsum_axes(s).back().strides[side] == 1) also(s.operands[side]);
      }
    } else if (s.kind() == kRepeat) {
      strip = static_cast<int64_t>(s.numbers[0]);
    } else if (s.kind() == kTake) {
      for (const ColumnRun& run : s.runs) strip = std::gcd(strip, run.count);
    } else if (s.kind() == kConcat || s.kind() == kSlice || is(index, "Add") || is(index, "Mul")) {
      for (const int operand : s.operands) {
        if (s.kind() != kElementwise || at(operand).width > 1) also(operand);
      }
    }
    return strips_[index] = strip;
  }

  // One step back through a statement that only moves columns, if the strip stays in one piece.
  std::optional<Factor> moved_from(Factor f) const {
    const Statement& s = at(f.statement);
    const int64_t last = f.offset + (size_ - 1) * f.stride;
    if (s.kind() == kSlice)
      return Factor{s.operands[0], f.offset + static_cast<int64_t>(s.numbers[0]), f.stride};
    if (s.kind() == kRepeat) {
      const auto times = static_cast<int64_t>(s.numbers[0]);
      if (f.offset / times == last / times) return Factor{s.operands[0], f.offset / times, 0};
    }
    int64_t begin = 0;
    for (size_t i = 0; s.kind() == kConcat && i < s.operands.size();
         begin += at(s.operands[i++]).width) {
      if (begin <= f.offset && last < begin + at(s.operands[i]).width) {
        return Factor{s.operands[i], f.offset - begin, f.stride};
      }
    }
    for (const ColumnRun& run : s.runs) {
      const int64_t stride = f.stride * run.stride;
      if (begin <= f.offset && last < begin + run.count &&
          (stride == 0 || stride == 1 || is_constant(s.operands[0]))) {
        return Factor{s.operands[0], run.first + (f.offset - begin) * run.stride, stride};
      }
      begin += run.count;
    }
    return std::nullopt;
  }

  Factor traced(Factor f) const {
    if (size_ == 1 || at(f.statement).width == 1) f.stride = 0;
    while (const std::optional<Factor> earlier = moved_from(f)) f = *earlier;
    return f;
  }

  Factor operand_of(Factor f, int side) const {
    const int operand = at(f.statement).operands[side];
    return traced({operand, at(operand).width == 1 ? 0 : f.offset, f.stride});
  }

  bool can_open(Factor f) const {
    if (f.stride != 1 || !can_open(f.statement)) return false;
    const int64_t strip =
        is(f.statement, "einsum") ? own_strip(f.statement) : at(f.statement).width;
    return f.offset % strip + size_ <= strip;
  }

  // Whether it is one product.
  bool is_product(Factor f) const {
    if (!can_open(f) || is(f.statement, "Add")) return false;
    return is(f.statement, "Mul") || einsum_size(at(f.statement)) == at(f.statement).width;
  }

  ProductTerm term_for(Factor f, bool may_open) const {
    std::vector<ProductTerm> terms;
    if (may_open && is_product(f)) open(f, terms);
    return !terms.empty() && terms[0].count < ProductTerm::kMostFactors ? terms[0]
                                                                        : ProductTerm{{f}, 1};
  }

  ProductTerm multiply(Factor a, Factor b, bool may_open_a, bool may_open_b) const {
    ProductTerm term = term_for(a, may_open_a);
    if (term.count == 1) {
      if (const ProductTerm other = term_for(b, may_open_b); other.count > 1) term = other, b = a;
    }
    const Statement& last = at(b.statement);
    if (last.kind() != kNumber || last.numbers[0] != 1) term.factors[term.count++] = b;
    return term;
  }

  void open_einsum(Factor f, std::vector<ProductTerm>& terms) const {
    const Statement& s = at(f.statement);
    const std::vector<EinsumAxis> axes = einsum_axes(s);
    const int64_t size = einsum_size(s);
    for (int64_t count = 0; count < size / s.width; ++count) {
      Factor factors[2] = {{s.operands[0], 0, axes.back().strides[0]},
                           {s.operands[1], 0, axes.back().strides[1]}};
      int64_t rest = count;
      for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
        const int64_t stride = axis->strides[2];
        const int64_t place =
            (stride ? f.offset / stride : std::exchange(rest, rest / axis->size)) % axis->size;
        for (int side = 0; side < 2; ++side) factors[side].offset += place * axis->strides[side];
      }
      const auto may_open = [&](int side) {
        return size <= kMostRereads * at(s.operands[side]).width;
      };
      terms.push_back(multiply(traced(factors[0]), traced(factors[1]), may_open(0), may_open(1)));
      terms.back().skips_zeros = size > s.width;
    }
  }

  // Appends the terms of a strip of an Add, a Mul or an einsum.
  void open(Factor f, std::vector<ProductTerm>& terms) const {
    if (is(f.statement, "einsum")) return open_einsum(f, terms);
    Factor a = operand_of(f, 0), b = operand_of(f, 1);
    if (is(f.statement, "Mul")) return terms.push_back(multiply(a, b, true, true));
    // Terms are added one by one, so only one side may have several, and it comes first.
    if (!can_open(a) || is_product(a)) std::swap(a, b);
    can_open(a) ? open(a, terms) : terms.push_back({{a}, 1});
    is_product(b) ? open(b, terms) : terms.push_back({{b}, 1});
  }

  const Program& program_;
  const std::function<bool(int)>& is_inner_;
  int64_t size_ = 0;
  mutable std::vector<int64_t> strips_ = std::vector<int64_t>(program_.statements.size());
};

}  // namespace

std::optional<Products> as_products(const Program& program, int index, int lanes,
                                    const std::function<bool(int)>& is_inner) {
  return Expander(program, is_inner).run(index, lanes);
}

}  // namespace ort_ext
