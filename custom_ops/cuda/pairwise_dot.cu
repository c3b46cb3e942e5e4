// A block stages a few columns of its samples' features in shared memory at a time, and each thread
// keeps the products of one tile on or below the diagonal.
#include "ops/pairwise_dot.h"

#include "cuda/indexing.cuh"
#include "cuda/kernels.h"

namespace ort_ext::cuda {
namespace {

constexpr int kTile = 4;
constexpr int kStagedRows = 256;

// What one sample takes of a block.
struct Layout {
  int rows, tiles;

  explicit Layout(int features)
      : rows(static_cast<int>(round_up(features, kTile))),
        tiles(rows / kTile * (rows / kTile + 1) / 2) {}

  ORT_EXT_HOST_DEVICE int samples() const { return at_most(kBlock / tiles, kStagedRows / rows); }
};

template <class T>
__global__ void __launch_bounds__(kBlock, 2)
    pairwise_dot_kernel(const PairwiseDotPlan plan, Layout layout, T* out) {
  using Real = Compute<T>;
  constexpr int kColumns = 128 / sizeof(Real);
  __shared__ Real staged[kStagedRows][kColumns + 1];  // The spare column spreads rows over banks.

  const Pairs pairs = plan.pairs;
  const int thread = threadIdx.x;
  const int64_t first_sample = int64_t{blockIdx.x} * layout.samples();
  const auto samples =
      static_cast<int>(at_most<int64_t>(layout.samples(), plan.samples - first_sample));
  const int sample = thread / layout.tiles;
  int top = 0, left = thread % layout.tiles * kTile;
  while (left > top) left -= top += kTile;

  Real totals[kTile][kTile] = {};
  for (int64_t begin = 0; begin < plan.width; begin += kColumns) {
    const auto columns = static_cast<int>(at_most<int64_t>(kColumns, plan.width - begin));
    if (const int column = thread % kColumns; column < columns) {
#pragma unroll 4
      for (int row = thread / kColumns; row < samples * layout.rows; row += kBlock / kColumns) {
        // The last feature fills up the last tiles.
        const Feature feature = plan.features[at_most(row % layout.rows, pairs.features - 1)];
        staged[row][column] =
            widen(feature.row<T>(first_sample + row / layout.rows)[begin + column]);
      }
    }
    __syncthreads();
    for (int column = 0; sample < samples && column < columns; ++column) {
      const auto* own = staged + sample * layout.rows;
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
#pragma unroll
        for (int j = 0; j < kTile; ++j) {
          totals[i][j] = mul_add(own[top + i][column], own[left + j][column], totals[i][j]);
        }
      }
    }
    __syncthreads();
  }

  if (sample >= samples) return;
  T* to = out + (first_sample + sample) * pairs.count();
#pragma unroll
  for (int i = 0; i < kTile; ++i) {
#pragma unroll
    for (int j = 0; j < kTile; ++j) {
      const int row = top + i, column = left + j;
      if (row >= pairs.features || column > row) continue;
      const T product = narrow<T>(totals[i][j]);
      if (const int at = pairs.position(row, column); at >= 0) to[at] = product;
      if (const int at = pairs.position(column, row); at >= 0) to[at] = product;
    }
  }
}

}  // namespace

void pairwise_dot(Context& context, Stream& stream) {
  const PairwiseDotPlan plan = plan_pairwise_dot(context);
  void* out = context.output(0, plan.output_shape());
  if (plan.pairs.count() == 0) return;
  const Layout layout(plan.pairs.features);
  FloatTypes::visit(context.input(0).type, [&]<class T>(T) {
    stream.launch(pairwise_dot_kernel<T>, {divide_up(plan.samples, layout.samples())}, plan, layout,
                  static_cast<T*>(out));
  });
}

}  // namespace ort_ext::cuda
