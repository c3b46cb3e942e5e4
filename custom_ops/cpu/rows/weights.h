// A program's vectors and matrices, widened and laid out for its instructions.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "core/context.h"
#include "cpu/rows/dense.h"
#include "cpu/rows/products.h"
#include "ops/schedule.h"

ORT_EXT_BEGIN_ISA

template <class N>
void widen_elements(DType type, const void* from, int64_t count, N* to) {
  FloatTypes::visit(type, [&]<class T>(T) HWY_ATTR {
    if constexpr (std::is_same_v<Compute<T>, N>) convert(static_cast<const T*>(from), count, to);
  });
}

// Widens elements [first, first + count) of `tensor`.
template <class N>
void read_elements(const Tensor& tensor, int64_t first, int64_t count, N* to) {
  widen_elements(tensor.type, offset_by(tensor.data, first * size_of(tensor.type)), count, to);
}

template <class N>
class Weights {
 public:
  Weights(const Context& context, const Program& program, const Schedule& schedule, int tile_rows)
      : of_values_(schedule.values.size()) {
    int64_t size = 0;
    const auto reserve = [&](int64_t more) {
      return std::exchange(size, size + round_up(more, kAlignment));
    };
    for (size_t i = 0; i < schedule.values.size(); ++i) {
      const TileValue& value = schedule.values[i];
      if (value.constant >= 0)
        of_values_[i] = reserve(value.width * (is_tiled(value) ? tile_rows : 1));
    }
    for (const DensePart& part : schedule.parts) {
      of_parts_.push_back(reserve(packed_size<N>(
          part.depth,
          program.statements[part.take >= 0 ? part.take : part.matrices[0].statement].width)));
    }
    storage_.resize(size + kAlignment);
    first_ =
        storage_.data() + -reinterpret_cast<uintptr_t>(storage_.data()) % kCacheLine / sizeof(N);
    for (size_t i = 0; i < schedule.values.size(); ++i) {
      const TileValue& value = schedule.values[i];
      if (value.constant < 0) continue;
      const std::vector<N> elements = elements_of(context, program.statements[value.constant]);
      const int64_t times = value.width / std::ssize(elements);
      for (int64_t at = 0; at < value.width * (is_tiled(value) ? tile_rows : 1); ++at) {
        first_[of_values_[i] + at] = elements[at % value.width / times];
      }
    }
    for (size_t i = 0; i < schedule.parts.size(); ++i) {
      pack(context, program, schedule.parts[i], schedule.parts[i].depth, first_ + of_parts_[i]);
    }
    for (const Products& each : schedule.products)
      products_.push_back(pack(context, program, each));
  }
  Weights(const Weights&) = delete;

  // A narrow constant is written out for each row of a tile, so that vectors can span rows.
  static bool is_tiled(const TileValue& value) { return value.width < VectorOf<N>::kLanes; }

  const N* constant(size_t value) const { return first_ + of_values_[value]; }
  const N* matrix(size_t part) const { return first_ + of_parts_[part]; }

  const PackedProducts<N>& products(size_t index) const { return products_[index]; }

  // For each row of a part that multiplies a difference, the largest size of its weights.
  std::span<const N> largest(size_t part) const { return largest_[part]; }

 private:
  static constexpr int64_t kAlignment = kCacheLine / sizeof(N);

  static std::vector<N> elements_of(const Context& context, const Statement& statement) {
    if (statement.kind() == StepKind::kNumber) return {static_cast<N>(statement.numbers[0])};
    std::vector<N> elements(statement.width);
    read_elements(context.input(statement.port), 0, statement.width, elements.data());
    return elements;
  }

  void pack(const Context& context, const Program& program, const DensePart& part, int64_t depth,
            N* to) {
    const int64_t width = program.statements[part.matrices[0].statement].width;
    std::vector<N> sum(depth * width), line(std::max(depth, width));
    for (const auto [statement, first] : part.matrices) {
      const Statement& matrix = program.statements[statement];
      const bool is_transposed = matrix.kind() == StepKind::kTransposedMatrix;
      const auto [lines, length] =
          is_transposed ? std::pair(width, depth) : std::pair(depth, width);
      for (int64_t i = 0; i < lines; ++i) {
        const int64_t start = is_transposed ? i * matrix.depth + first : (first + i) * width;
        read_elements(context.input(matrix.port), start, length, line.data());
        for (int64_t j = 0; j < length; ++j)
          sum[is_transposed ? j * width + i : i * width + j] += line[j];
      }
    }
    std::vector<N>& largest = largest_.emplace_back(depth);
    std::vector<int64_t> columns;
    for (const ColumnRun run : part.take >= 0 ? program.statements[part.take].runs
                                              : std::vector{ColumnRun{0, width, 1}}) {
      for (int64_t i = 0; i < run.count; ++i) columns.push_back(run.first + i * run.stride);
    }
    const auto element = [&](int64_t row, int64_t column) {
      const N weight = sum[row * width + columns[column]];
      largest[row] = std::max(largest[row], magnitude(weight));
      return weight;
    };
    pack_matrix(depth, std::ssize(columns), element, to);
  }

  static PackedProducts<N> pack(const Context& context, const Program& program,
                                const Products& given) {
    PackedProducts<N> packed = {given.strip, {}, {}, {}};
    std::vector<N>& constants = packed.constants;
    std::map<int, std::vector<N>> widened;
    for (size_t next = 0; const size_t end : given.ends) {
      for (; next < end; ++next) {
        const ProductTerm& term = given.terms[next];
        const size_t size_before = constants.size();
        typename PackedProducts<N>::Term own = {{}, {}, 1 << term.count};
        bool is_zero = false;
        for (int k = 0; k < term.count; ++k) {
          const Factor& factor = term.factors[k];
          own.form |= (factor.stride != 0) << k;
          own.operands[k] = factor.operand;
          own.offsets[k] =
              static_cast<int32_t>(factor.operand < 0 ? constants.size() : factor.offset);
          if (factor.operand >= 0) continue;
          std::vector<N>& elements = widened[factor.statement];
          if (elements.empty())
            elements = elements_of(context, program.statements[factor.statement]);
          for (int64_t i = 0; i < (factor.stride ? given.strip : 1); ++i)
            constants.push_back(elements[factor.offset + i * factor.stride]);
          is_zero |= std::all_of(constants.begin() + own.offsets[k], constants.end(),
                                 [](N x) { return x == 0; });
        }
        if (is_zero && term.skips_zeros) {
          constants.resize(size_before);
        } else {
          packed.terms.push_back(own);
        }
      }
      packed.ends.push_back(packed.terms.size());
    }
    return packed;
  }

  std::vector<PackedProducts<N>> products_;
  std::vector<N> storage_;
  N* first_;
  std::vector<int64_t> of_values_, of_parts_;
  std::vector<std::vector<N>> largest_;
};

ORT_EXT_END_ISA
