#include "cpu/rows/products.h"

ORT_EXT_BEGIN_ISA
namespace {

template <class N>
struct Block {
  std::span<const typename PackedProducts<N>::Term> terms;
  const Rows<N>* operands;
  const N* constants;
  const Runs* runs;
  int rows;
  N* out;
  int64_t width, strip;
};

// kVectors vectors of one strip from its `column` on, or with none its last few columns.
template <class N, int kVectors, bool kByRun>
HWY_NOINLINE void run_block(const Block<N>& block, int64_t column, Upcoming ahead) {
  using V = VectorOf<N>;
  constexpr int kTotals = std::max(kVectors, 1);
  const int64_t rest = block.strip - column;
  const auto at = [=](int v) { return Step<V, (kVectors > 0)>{v * V::kLanes, rest}; };
  for (int i = 0; i < (kByRun ? block.runs->count : block.rows); ++i) {
    const int first = kByRun ? block.runs->start[i] : i,
              end = kByRun ? block.runs->start[i + 1] : i + 1;
    for (int r = first; r < end; ++r) ahead.fetch(r);
    V totals[kTotals];
    for (V& total : totals) total = V(-0.0);
    for (const auto& term : block.terms) {
      const auto add = [&]<int kForm>(int r) __attribute__((always_inline)) HWY_ATTR {
        constexpr int kCount = std::bit_width<unsigned>(kForm) - 1;
        const N* from[kCount];
        V numbers[kCount];
#pragma GCC unroll 3
        for (int k = 0; k < kCount; ++k) {
          from[k] =
              (term.operands[k] < 0 ? block.constants : block.operands[term.operands[k]].at[r]) +
              term.offsets[k];
          kForm >> k & 1 ? void(from[k] += column) : void(numbers[k] = V(*from[k]));
        }
#pragma GCC unroll 8
        for (int v = 0; v < kTotals; ++v) {
          const auto factor = [&](int k) HWY_ATTR {
            return kForm >> k & 1 ? at(v).load(from[k]) : numbers[k];
          };
          if constexpr (kCount == 1) {
            totals[v] = totals[v] + factor(0);
          } else {
            totals[v] = mul_add(kCount == 2 ? factor(0) : factor(0) * factor(1), factor(kCount - 1),
                                totals[v]);
          }
        }
      };
#define ORT_EXT_FORM(form)                                              \
  case form:                                                            \
    for (int r = first; r < end; ++r) add.template operator()<form>(r); \
    break
      switch (term.form) {
        ORT_EXT_FORM(2);
        ORT_EXT_FORM(3);
        ORT_EXT_FORM(4);
        ORT_EXT_FORM(5);
        ORT_EXT_FORM(6);
        ORT_EXT_FORM(7);
        ORT_EXT_FORM(8);
        ORT_EXT_FORM(9);
        ORT_EXT_FORM(10);
        ORT_EXT_FORM(11);
        ORT_EXT_FORM(12);
        ORT_EXT_FORM(13);
        ORT_EXT_FORM(14);
        ORT_EXT_FORM(15);
      }
#undef ORT_EXT_FORM
    }
#pragma GCC unroll 8
    for (int v = 0; v < kTotals; ++v) at(v).store(totals[v], block.out + i * block.width + column);
  }
}

template <class N, bool kByRun, int kVectors = 8>
void run_from(int64_t column, const Block<N>& block, Prefetches& ahead) {
  constexpr int64_t kColumns = kVectors * VectorOf<N>::kLanes;
  if constexpr (kVectors == 0) {
    if (column < block.strip) run_block<N, 0, kByRun>(block, column, ahead.take());
  } else {
    for (; column + kColumns <= block.strip; column += kColumns)
      run_block<N, kVectors, kByRun>(block, column, ahead.take());
    run_from<N, kByRun, kVectors / 2>(column, block, ahead);
  }
}

}  // namespace

template <class N>
void PackedProducts<N>::run(std::span<const Rows<N>> operands, const Runs* runs, int rows, N* out,
                            Prefetches& ahead) const {
  const int64_t width = strip * std::ssize(ends);
  for (size_t i = 0, begin = 0; i < ends.size(); begin = ends[i++]) {
    const std::span<const Term> own = std::span(terms).subspan(begin, ends[i] - begin);
    (runs ? run_from<N, true> : run_from<N, false>)(0,
                                                    {own, operands.data(), constants.data(), runs,
                                                     rows, out + i * strip, width, strip},
                                                    ahead);
  }
}

template struct PackedProducts<float>;
template struct PackedProducts<double>;

ORT_EXT_END_ISA
