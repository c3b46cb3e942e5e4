// A block stages a few columns of its samples' features in shared memory at a time, and each thread
// keeps the products of one tile on or below the diagonal.
#include "ops/pairwise_dot.h"

#include "cuda/indexing.cuh"
#include "cuda/kernels.h"

namespace ort_ext::cuda {
namespace {

constexpr int kTile = 4;
constexpr int kStagedRows = kBlock;
constexpr int kLoads = 8;  // That a thread has in flight.

// What one sample takes of a block.
struct Layout {
  int rows, tiles;

  explicit Layout(int features)
      : rows(static_cast<int>(round_up(features, kTile))),
        tiles(rows / kTile * (rows / kTile + 1) / 2) {}

  ORT_EXT_HOST_DEVICE int samples() const { return at_most(kBlock / tiles, kStagedRows / rows); }
};

template <class T>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 8 ? 2 : 4)
    pairwise_dot_kernel(const PairwiseDotPlan plan, Layout layout, T* out) {
  using Real = Compute<T>;
  constexpr int kColumns = 128 / sizeof(Real);
  constexpr int kPitch = kColumns + 1;  // The spare column spreads rows over banks.
  constexpr int kRoom = kStagedRows * kPitch;
  __shared__ Real staged[kRoom];
  __shared__ const T* sources[kStagedRows];

  const Pairs pairs = plan.pairs;
  const int thread = threadIdx.x;
  const int64_t first_sample = int64_t{blockIdx.x} * layout.samples();
  const auto samples =
      static_cast<int>(at_most<int64_t>(layout.samples(), plan.samples - first_sample));
  const int sample = thread / layout.tiles;
  int top = 0, left = thread % layout.tiles * kTile;
  while (left > top) left -= top += kTile;

  const int rows = samples * layout.rows;
  if (thread < rows) {
    // The last feature fills up the last tiles.
    const Feature feature = plan.features[at_most(thread % layout.rows, pairs.features - 1)];
    sources[thread] = feature.row<T>(first_sample + thread / layout.rows);
  }
  __syncthreads();

  Real totals[kTile][kTile] = {};
  for (int64_t begin = 0; begin < plan.width; begin += kColumns) {
    const auto columns = static_cast<int>(at_most<int64_t>(kColumns, plan.width - begin));
    const int lanes = columns > kColumns / 2 ? kColumns : kColumns / 2;
    if (const int column = thread & (lanes - 1); column < columns) {
#pragma unroll 1
      for (int first = thread / lanes, step = kBlock / lanes; first < rows;
           first += kLoads * step) {
        T loaded[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i)
          loaded[i] = sources[at_most(first + i * step, rows - 1)][begin + column];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (first + i * step < rows)
            staged[(first + i * step) * kPitch + column] = widen(loaded[i]);
        }
      }
    }
    __syncthreads();
    for (int column = 0; sample < samples && column < columns; ++column) {
      const Real* own = staged + sample * layout.rows * kPitch + column;
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
#pragma unroll
        for (int j = 0; j < kTile; ++j) {
          totals[i][j] = mul_add(own[(top + i) * kPitch], own[(left + j) * kPitch], totals[i][j]);
        }
      }
    }
    __syncthreads();
  }

  // The products pass through shared memory, so that a warp writes neighbouring ones.
  const int count = samples * pairs.count();
  constexpr int kMostProducts = 2 * kBlock * kTile * kTile;  // Only float64 takes two rounds.
#pragma unroll
  for (int done = 0; done < kMostProducts; done += kRoom) {
    if (done >= count) break;
    const auto place = [&](int position, Real product) {
      const int at = sample * pairs.count() + position - done;
      if (position >= 0 && at >= 0 && at < kRoom) staged[at] = product;
    };
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
#pragma unroll
      for (int j = 0; j < kTile; ++j) {
        const int row = top + i, column = left + j;
        if (sample >= samples || row >= pairs.features || column > row) continue;
        place(pairs.position(row, column), totals[i][j]);
        place(pairs.position(column, row), totals[i][j]);
      }
    }
    __syncthreads();
    T* to = out + first_sample * pairs.count() + done;
    for (int at = thread; at < at_most(count - done, +kRoom); at += kBlock)
      to[at] = narrow<T>(staged[at]);
    __syncthreads();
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
