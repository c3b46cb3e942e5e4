#include "cpu/rows/dense.h"

ORT_EXT_BEGIN_ISA
namespace {

// Rows [begin, end) in blocks of kRows, and kVectors vectors of columns from `column` on, of which
// the last may be partial.
template <class N, int kVectors, bool kWhole, int kRows>
HWY_NOINLINE void run_blocks(const Layer<N>& layer, int begin, int end, int64_t column, N* out,
                             Upcoming ahead) {
  using V = VectorOf<N>;
  const int64_t width = layer.width, last_lanes = width - column - (kVectors - 1) * V::kLanes;
  for (int first = begin; first < end; first += kRows) {
    for (int r = 0; r < kRows; ++r) ahead.fetch(first + r);
    V totals[kRows][kVectors];
    const auto for_each_total = [&](auto use) __attribute__((always_inline)) HWY_ATTR {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) use(totals[r][v], r, v);
      }
    };
    for_each_total([](V& total, int, int) HWY_ATTR { total = V(0); });

    for (const auto& product : layer.products) {
      const N* inputs[kRows];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r)
        inputs[r] = product.rows[first + r] + layer.group * product.depth;
      const N* weights = product.matrix + column * product.depth;
#pragma GCC unroll 2
      for (int64_t k = 0, depth = product.depth; k < depth; ++k, weights += kVectors * V::kLanes) {
        V row[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) row[v] = in_register(load<V>(weights + v * V::kLanes));
        for_each_total([&](V& total, int r, int v)
                           HWY_ATTR { total = mul_add(V(inputs[r][k]), row[v], total); });
      }
    }
    for (const auto& operand : layer.operands) {
      using enum OperandUse;
      const auto at = [&](int r, int v) HWY_ATTR {
        const N* from = operand.rows[first + r] + column + v * V::kLanes;
        return kWhole || v < kVectors - 1 ? load<V>(from) : load_first<V>(from, last_lanes);
      };
      if (operand.use == kMultiply) {
        for_each_total([&](V& total, int r, int v) HWY_ATTR { total = total * at(r, v); });
      } else if (operand.use == kMultiplyByNumber) {
        for_each_total([&](V& total, int r, int)
                           HWY_ATTR { total = total * V(*operand.rows[first + r]); });
      } else {
        const V sign(operand.use == kAdd ? 1 : -1);
        for_each_total([&](V& total, int r, int v)
                           HWY_ATTR { total = mul_add(at(r, v), sign, total); });
      }
    }
    const V lowest(layer.clamps ? 0 : -kInfinity<N>);
    for_each_total([&](V& total, int r, int v) HWY_ATTR {
      N* to = out + ((first + r) * layer.groups + layer.group) * width + column + v * V::kLanes;
      const V result = at_least(total, lowest);
      kWhole || v < kVectors - 1 ? store(result, to) : store_first(result, to, last_lanes);
    });
  }
}

template <class N, int kVectors, bool kWhole>
void run_panel(const Layer<N>& layer, int rows, int64_t column, N* out, Prefetches& ahead) {
  constexpr int kRows = kRowStep;
  const int split = rows % kRows > kRows / 2 ? rows : rows - rows % kRows;
  run_blocks<N, kVectors, kWhole, kRows>(layer, 0, split, column, out, ahead.take());
  if (split < rows) run_blocks<N, kVectors, kWhole, kRows / 2>(layer, split, rows, column, out, {});
}

template <class N, int kVectors>
void run_last_panel(const Layer<N>& layer, int rows, int64_t column, N* out, Prefetches& ahead) {
  constexpr int kLanes = VectorOf<N>::kLanes;
  if (const int64_t rest = layer.width - column; rest > (kVectors - 1) * kLanes) {
    // Without AVX-512 a partial load is slow, and with it not worth a loop of its own.
    if constexpr (HWY_MAX_BYTES < 64) {
      if (rest == kVectors * kLanes)
        return run_panel<N, kVectors, true>(layer, rows, column, out, ahead);
    }
    run_panel<N, kVectors, false>(layer, rows, column, out, ahead);
  } else if constexpr (kVectors > 1) {
    run_last_panel<N, kVectors - 1>(layer, rows, column, out, ahead);
  }
}

}  // namespace

template <class N>
void run_layer(const Layer<N>& layer, int rows, N* out, Prefetches& ahead) {
  constexpr int kVectors = kPanelColumns<N> / VectorOf<N>::kLanes;
  int64_t column = 0;
  for (; column + kPanelColumns<N> <= layer.width; column += kPanelColumns<N>) {
    run_panel<N, kVectors, true>(layer, rows, column, out, ahead);
  }
  run_last_panel<N, kVectors>(layer, rows, column, out, ahead);
}

template void run_layer(const Layer<float>&, int, float*, Prefetches&);
template void run_layer(const Layer<double>&, int, double*, Prefetches&);

ORT_EXT_END_ISA
