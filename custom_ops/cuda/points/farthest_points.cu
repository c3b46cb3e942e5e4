// A block samples a cloud. Each step measures all its points against the newest sample.
#include "cuda/kernels.h"
#include "cuda/points/points.cuh"
#include "cuda/team.cuh"
#include "ops/neighbours.h"

namespace ort_ext::cuda {
namespace {

// A point's gap is its squared distance to the nearest sample, or one of these.
constexpr int kNotFinite = -1, kTaken = -2;

template <class N>
__global__ void __launch_bounds__(kLargestBlock)
    sample_clouds(Points<N> points, const CloudRange* clouds, Team block, N* gaps, int64_t* out) {
  const CloudRange cloud = clouds[blockIdx.x];
  int32_t newest = -1;
  for (int64_t at = cloud.first_query; at < cloud.end_query; ++at) {
    // With its gap negated, the farthest point is the least candidate.
    const Candidate<N> none = {kInfinity<N>, INT32_MAX};
    Candidate<N> best = none;
    for (Span rows = block.share(cloud.first_point, cloud.end_point); rows.has(0); rows.skip(1)) {
      N& gap = gaps[rows[0]];
      if (newest < 0) {
        gap = points.is_finite(rows[0]) ? kInfinity<N> : kNotFinite;
      } else if (rows[0] == newest) {
        gap = kTaken;
      } else if (gap > 0) {
        gap = at_most(gap, points.distance(points[newest], rows[0]));
      }
      const Candidate<N> own = {-gap, static_cast<int32_t>(rows[0])};
      if (own < best) best = own;
    }
    newest =
        block.merge(best, none, [](Candidate<N> a, Candidate<N> b) { return a < b ? a : b; }).row;
    if (threadIdx.x == 0) out[at] = newest;
  }
}

}  // namespace

void farthest_points(Context& context, Stream& stream) {
  constexpr int kPointsPerThread = 4;
  check_sampling(context);
  const Tensor &points = context.input(0), &batch = context.input(1);
  const std::vector<CloudRange> clouds =
      clouds_to_sample(context, stream.on_host(batch.indices(), batch.size()));
  auto* out =
      static_cast<int64_t*>(context.output(0, {clouds.empty() ? 0 : clouds.back().end_query}));
  if (clouds.empty()) return;
  const int64_t count = std::ssize(clouds);
  const Team block(0, std::clamp(bits_for(points.shape[0] / count / kPointsPerThread),
                                 kWarpBits + 1, kLargestBlockBits));
  PointTypes::visit(points.type, [&]<class N>(N) {
    stream.launch(sample_clouds<N>, block.grid_for(count), Points<N>(points),
                  static_cast<const CloudRange*>(stream.upload(std::as_bytes(std::span(clouds)))),
                  block, stream.scratch<N>(points.shape[0]), out);
  });
}

}  // namespace ort_ext::cuda
