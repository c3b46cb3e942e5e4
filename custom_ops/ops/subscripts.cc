// The subscripts of a row program's einsum, such as `k3c64`: each axis as a letter and its size.
#include <algorithm>
#include <charconv>

#include "ops/program.h"

namespace ort_ext {
namespace {

struct Axis {
  char letter;
  int64_t size;
};

// A row of one number has no axes, and is written `1`.
std::vector<Axis> read_axes(std::string_view text) {
  std::vector<Axis> axes;
  int64_t total = 1;
  for (const char *at = text.data(), *end = at + text.size(); at < end && text != "1";) {
    Axis axis = {*at, 0};
    const auto [next, error] = std::from_chars(at + 1, end, axis.size);
    const bool is_new = std::ranges::count(axes, axis.letter, &Axis::letter) == 0;
    if (error != std::errc() || axis.letter < 'a' || axis.letter > 'z' || !is_new ||
        axis.size < 1 || axis.size > kMaxEinsumSize / total) {
      fail("'", printable(text.substr(0, 40)),
           "' must give each axis a letter of its own and a size, as in k3c64");
    }
    total *= axis.size, at = next;
    axes.push_back(axis);
  }
  return axes;
}

}  // namespace

std::vector<double> read_subscripts(std::span<const std::string_view, 3> texts) {
  const std::vector<Axis> sides[] = {read_axes(texts[0]), read_axes(texts[1]), read_axes(texts[2])};
  std::vector<Axis> all;
  for (const std::vector<Axis>& side : sides) {
    for (const Axis axis : side) {
      const auto known = std::ranges::find(all, axis.letter, &Axis::letter);
      if (known == all.end() && &side == &sides[2])
        fail("no operand has the axis ", std::string(1, axis.letter));
      if (known != all.end() && known->size != axis.size)
        fail("the axis ", std::string(1, axis.letter), " has two sizes");
      if (known != all.end()) all.erase(known);
      all.push_back(axis);
    }
  }
  if (sides[2].empty()) all.push_back({'_', 1});
  std::vector<double> numbers;
  int64_t total = 1;
  for (const Axis axis : all) {
    if ((total *= axis.size) > kMaxEinsumSize)
      fail("an einsum may have at most ", kMaxEinsumSize, " products in a row");
    numbers.push_back(axis.size);
    for (const std::vector<Axis>& side : sides) {
      int64_t stride = &side == &sides[2] && side.empty() && axis.letter == '_';
      for (const Axis other : side) stride = other.letter == axis.letter ? 1 : stride * other.size;
      numbers.push_back(stride);
    }
  }
  return numbers;
}

std::vector<EinsumAxis> einsum_axes(const Statement& s) {
  std::vector<EinsumAxis> axes;
  for (auto n = s.numbers.begin(); n != s.numbers.end(); n += 4) {
    axes.push_back({int64_t(n[0]), {int64_t(n[1]), int64_t(n[2]), int64_t(n[3])}});
  }
  return axes;
}

int64_t einsum_strip(const Program& program, const Statement& s) {
  const EinsumAxis last = einsum_axes(s).back();
  for (int side = 0; side < 2; ++side) {
    if (last.strides[side] > 1 && program.operand(s, side).kind() != StepKind::kVector) return 1;
  }
  return last.size;
}

int64_t einsum_size(const Statement& s, int side) {
  int64_t size = 1;
  for (const EinsumAxis& axis : einsum_axes(s))
    size *= side < 0 || axis.strides[side] ? axis.size : 1;
  return size;
}

}  // namespace ort_ext
