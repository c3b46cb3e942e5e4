// The steps within a row. A block runs each on all the rows of its tile, and then the next.
#pragma once

#include "cuda/rows/script.h"
#include "cuda/team.cuh"

namespace ort_ext::cuda {

// clang-format off
#include "math/activations.inl"
#include "math/steps.inl"
// clang-format on

// The half types share float32's kernel.
template <class N>
ORT_EXT_DEVICE N read_element(const Step& tensor, int64_t at) {
  if constexpr (kIsFloat32<N>) {
    if (tensor.type == DType::kFloat16) return widen(static_cast<const Float16*>(tensor.data)[at]);
    if (tensor.type == DType::kBFloat16)
      return widen(static_cast<const BFloat16*>(tensor.data)[at]);
  }
  return static_cast<const N*>(tensor.data)[at];
}

template <class N>
ORT_EXT_DEVICE void write_element(const Step& tensor, int64_t at, N value) {
  if constexpr (kIsFloat32<N>) {
    if (tensor.type == DType::kFloat16)
      return void(static_cast<Float16*>(tensor.data)[at] = narrow<Float16>(value));
    if (tensor.type == DType::kBFloat16)
      return void(static_cast<BFloat16*>(tensor.data)[at] = narrow<BFloat16>(value));
  }
  static_cast<N*>(tensor.data)[at] = value;
}

// A script in device memory. Its vectors and matrices are in the type that it computes in.
struct DeviceScript {
  const Step* steps;
  const int* details;
  int count;

  ORT_EXT_DEVICE const Step& operand(const Step& of, int i) const {
    return steps[details[of.first_detail + i]];
  }
  ORT_EXT_DEVICE const int* numbers(const Step& of) const {
    return details + of.first_detail + of.operands;
  }
};

template <class N>
struct Operand {
  const N* data;
  int width, row_stride, column_stride;

  ORT_EXT_DEVICE N operator()(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
};

template <class N>
class Tile {
 public:
  DeviceScript script;
  N* room;
  int capacity, rows;
  const int64_t* row_numbers;  // In the node's inputs.
  unsigned* bad_lookup;

  ORT_EXT_DEVICE Operand<N> operand(const Step& of, int i) const {
    const Step& x = script.operand(of, i);
    const bool is_vector = x.kind == StepKind::kVector;
    return {is_vector ? static_cast<const N*>(x.data) : place_of(x), x.width,
            is_vector ? 0 : x.width, x.width > 1};
  }

  // Neighbouring threads take neighbouring columns.
  template <class Visit>
  ORT_EXT_DEVICE static void for_each(const Step& step, int rows, int columns, Visit visit) {
    const int across = 1 << step.column_bits;
    for (int row = threadIdx.x >> step.column_bits; row < rows; row += kBlock >> step.column_bits) {
      for (int column = threadIdx.x & (across - 1); column < columns; column += across)
        visit(row, column);
    }
  }

  ORT_EXT_DEVICE void run(const Step& step) const {
    switch (step.kind) {
      case StepKind::kRows:
        return fetch(step, step, [&](int row) { return step.rows == 1 ? 0 : row_numbers[row]; });
      case StepKind::kNumber:
        return fill(step, [&](int, int) { return static_cast<N>(step.number); });
      case StepKind::kLookup:
        return look_up_rows(step);
      case StepKind::kSlice:
      case StepKind::kRepeat:
      case StepKind::kConcat:
      case StepKind::kTake:
        return rearrange(step);
      case StepKind::kEinsum:
        return einsum(step);
      case StepKind::kElementwise:
        return map(step);
      case StepKind::kDense:
        return dense(step);
      case StepKind::kLayerNorm:
        return layer_norm(step);
      case StepKind::kBatchNorm:
        return batch_norm(step);
      case StepKind::kSum:
        return reduce_groups<Sum>(step);
      case StepKind::kMax:
        return reduce_groups<Maximum>(step);
      case StepKind::kWrite:
        return write(step);
      default:
        return;
    }
  }

 private:
  static constexpr int kBatch = 4;

  ORT_EXT_DEVICE N* place_of(const Step& step) const { return room + step.room * capacity; }

  template <class Element>
  ORT_EXT_DEVICE void fill(const Step& step, int first, int count, Element element) const {
    N* out = place_of(step) + first;
    for_each(step, rows, count,
             [&](int row, int column) { out[row * step.width + column] = element(row, column); });
  }
  template <class Element>
  ORT_EXT_DEVICE void fill(const Step& step, Element element) const {
    fill(step, 0, step.width, element);
  }

  // Calls visit(rows, column), where the last row may come more than once.
  template <class Visit>
  ORT_EXT_DEVICE void for_each_batch(const Step& step, Visit visit) const {
    for_each(step, (rows + kBatch - 1) / kBatch, step.width, [&](int batch, int column) {
      int own[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) own[i] = at_most(batch * kBatch + i, rows - 1);
      visit(own, column);
    });
  }

  // Several loads are under way before any is used. A negative source gives zeros.
  template <class Source>
  ORT_EXT_DEVICE void fetch(const Step& step, const Step tensor, Source source) const {
    for_each_batch(step, [&](const int (&own)[kBatch], int column) {
      int64_t from[kBatch];
      N values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) from[i] = source(own[i]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        values[i] = from[i] < 0 ? 0 : read_element<N>(tensor, from[i] * step.width + column);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) place_of(step)[own[i] * step.width + column] = values[i];
    });
  }

  ORT_EXT_DEVICE void look_up_rows(const Step& step) const {
    const Step &table = script.operand(step, 0), &given = script.operand(step, 1);
    const IndexArray ids = {given.data, given.type};
    const int64_t size = table.rows, stride = given.rows == 1 ? 0
                                              : given.kind == StepKind::kColumn
                                                  ? *script.numbers(given)
                                                  : 1;
    fetch(step, table, [&](int row) {
      const int64_t id = ids[row_numbers[row] * stride], source = id < 0      ? id + size
                                                                  : id < size ? id
                                                                              : -1;
      if (source < 0) atomicOr(bad_lookup, 1u);
      return source;
    });
  }

  ORT_EXT_DEVICE void rearrange(const Step& step) const {
    const int* numbers = script.numbers(step);
    const Operand<N> x = operand(step, 0);
    if (step.kind == StepKind::kRepeat) {
      return fill(step,
                  [&, times = numbers[0]](int row, int column) { return x(row, column / times); });
    }
    for (int part = 0, done = 0; done < step.width; ++part) {
      const Operand<N> from = step.kind == StepKind::kConcat ? operand(step, part) : x;
      const bool is_take = step.kind == StepKind::kTake;
      const int first = step.kind == StepKind::kConcat ? 0 : numbers[3 * part],
                stride = is_take ? numbers[3 * part + 2] : 1;
      const int count = is_take ? numbers[3 * part + 1] : at_most(from.width, step.width);
      fill(step, done, count,
           [&](int row, int column) { return from(row, first + column * stride); });
      done += count;
    }
  }

  ORT_EXT_DEVICE void map(const Step& step) const {
    const Operand<N> x = operand(step, 0), y = operand(step, step.operands > 1),
                     z = operand(step, step.operands - 1);
    int formula = 0;
    for_each_step([&]<class Formula>(Formula) {
      if (formula++ != step.formula) return;
      const Formula apply = {static_cast<float>(step.number)};
      fill(step, [&](int row, int column) {
        return apply(x(row, column), y(row, column), z(row, column));
      });
    });
  }

  // A thread uses each weight for several rows.
  ORT_EXT_DEVICE void dense(const Step& step) const {
    const Operand<N> x = operand(step, 0);
    const Step& matrix = script.operand(step, 1);
    const int depth = *script.numbers(matrix), width = matrix.width;
    for_each_batch(step, [&](const int (&own)[kBatch], int column) {
      const N* weight = static_cast<const N*>(matrix.data) + column % width;
      N totals[kBatch] = {};
      for (int k = column / width * depth, end = k + depth; k < end; ++k, weight += width) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) totals[i] = mul_add(x(own[i], k), *weight, totals[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) place_of(step)[own[i] * step.width + column] = totals[i];
    });
  }

  ORT_EXT_DEVICE void einsum(const Step& step) const {
    struct Axis {
      int size, left, right, result;
    };
    struct Columns {
      int left, right;
    };
    const Operand<N> x = operand(step, 0), y = operand(step, 1);
    const auto* axes = reinterpret_cast<const Axis*>(script.numbers(step));
    const auto move = [&](Columns at, int index, int first, int end) {
      for (int i = end - 1; i >= first; index /= axes[i--].size) {
        at.left += index % axes[i].size * axes[i].left,
            at.right += index % axes[i].size * axes[i].right;
      }
      return at;
    };
    int summed = 0, products = 1;
    while (axes[summed].result == 0) products *= axes[summed++].size;
    const Axis inner = summed > 0 ? axes[summed - 1] : Axis{1, 0, 0, 0};
    fill(step, [&](int row, int column) {
      const Columns start = move({}, column, summed, (step.details - step.operands) / 4);
      N total = 0;
      for (int outer = 0; outer * inner.size < products; ++outer) {
        const Columns at = move(start, outer, 0, summed - 1);
        for (int i = 0; i < inner.size; ++i) {
          const N a = x(row, at.left + i * inner.left), b = y(row, at.right + i * inner.right);
          const bool is_constant_zero =
              (x.row_stride == 0 && a == 0) || (y.row_stride == 0 && b == 0);
          if (!is_constant_zero) total = mul_add(a, b, total);
        }
      }
      return total;
    });
  }

  // A few lanes share each of `count` groups of `size` columns. All call visit(group, columns,
  // team), where the columns are none if there is no such group.
  template <class Visit>
  ORT_EXT_DEVICE static void for_each_group(int count, int size, Visit visit) {
    constexpr int kColumnsPerLane = 4;
    int bits = 0;
    while (bits < kWarpBits && kColumnsPerLane << bits < size) ++bits;
    const Team team(0, bits);
    for (int first = 0; first < count; first += kBlock >> bits) {
      const int group = first + (threadIdx.x >> bits);
      visit(group, team.share(0, group < count ? size : 0), team);
    }
  }

  template <class Reducer, class Element>
  ORT_EXT_DEVICE static N total_of(Span columns, Team team, Element element) {
    N total = Reducer::template identity<N>();
    for (; columns.has(0); columns.skip(1))
      total = Reducer::combine(total, element(static_cast<int>(columns[0])));
    return team.merge_in_warp(total, [](N a, N b) { return Reducer::combine(a, b); });
  }

  template <class Reducer>
  ORT_EXT_DEVICE void reduce_groups(const Step& step) const {
    const Operand<N> x = operand(step, 0);
    const int size = x.width / step.width;
    for_each_group(rows * step.width, size, [&](int group, Span columns, Team team) {
      const int row = group / step.width, first = group % step.width * size;
      const N total =
          total_of<Reducer>(columns, team, [&](int column) { return x(row, first + column); });
      if (columns.has(0) && team.split() == 0) place_of(step)[group] = total;
    });
  }

  // Two passes, so that a large mean does not cancel the variance.
  ORT_EXT_DEVICE void layer_norm(const Step& step) const {
    const Operand<N> x = operand(step, 0), scale = operand(step, 1), bias = operand(step, 2);
    for_each_group(rows, step.width, [&](int row, Span columns, Team team) {
      const N mean =
          total_of<Sum>(columns, team, [&](int column) { return x(row, column); }) / step.width;
      const auto square = [&](int column) {
        return (x(row, column) - mean) * (x(row, column) - mean);
      };
      const N factor = 1 / square_root(total_of<Sum>(columns, team, square) / step.width +
                                       static_cast<N>(step.number));
      for (; columns.has(0); columns.skip(1)) {
        const int column = static_cast<int>(columns[0]);
        place_of(step)[row * step.width + column] =
            mul_add((x(row, column) - mean) * factor, scale(0, column), bias(0, column));
      }
    });
  }

  ORT_EXT_DEVICE void batch_norm(const Step& step) const {
    const Operand<N> x = operand(step, 0), scale = operand(step, 1), bias = operand(step, 2),
                     mean = operand(step, 3), variance = operand(step, 4);
    fill(step, [&](int row, int column) {
      const N factor =
          scale(0, column) / square_root(variance(0, column) + static_cast<N>(step.number));
      return mul_add(x(row, column) - mean(0, column), factor, bias(0, column));
    });
  }

  ORT_EXT_DEVICE void write(const Step& step) const {
    const Operand<N> x = operand(step, 0);
    for_each(step, rows, step.width, [&](int row, int column) {
      write_element(step, row_numbers[row] * step.width + column, x(row, column));
    });
  }
};

}  // namespace ort_ext::cuda
