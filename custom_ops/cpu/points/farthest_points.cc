// A new sample brings only the points near it closer to the samples, so most of the tree is
// skipped.
#include "cpu/kernels.h"
#include "cpu/points/cloud.h"

ORT_EXT_BEGIN_ISA
namespace {

template <class N>
class Sampler {
  using V = VectorOf<N>;
  using Row = typename Cloud<N>::Row;
  using Rows = VectorOf<Row>;
  static constexpr int kBlock = Cloud<N>::kBlock;

 public:
  Sampler(const N* points, int64_t dimensions, const CloudRange& range)
      : points_(points), cloud_(points, dimensions, range) {
    for (const Row row : cloud_.rows) gaps_.push_back(row < 0 ? -1 : kInfinity<N>);
    for (const auto& node : cloud_.nodes) best_.push_back({kInfinity<N>, node.lowest_row});
  }

  // Gives -1 once all are taken.
  int64_t take() {
    const Farthest next = best_[0];
    if (next.gap < 0 || next.row == INT32_MAX) return -1;
    update(0, points_ + next.row * cloud_.dimensions, next.row);
    return next.row;
  }

 private:
  struct Farthest {
    N gap;  // The squared distance to the nearest sample, or -1 for a sample.
    Row row;
  };

  void update(int32_t index, const N* sample, Row row) {
    const auto& node = cloud_.nodes[index];
    if (!node.second_child) return update_leaf(index, sample, row);
    for (const int32_t child : {index + 1, node.second_child}) {
      if (best_[child].row == row || cloud_.distance_to_box(sample, child) < best_[child].gap)
        update(child, sample, row);
    }
    const Farthest a = best_[index + 1], b = best_[node.second_child];
    best_[index] = a.gap > b.gap || (a.gap == b.gap && a.row < b.row) ? a : b;
  }

  void update_leaf(int32_t index, const N* sample, Row row) {
    const auto& node = cloud_.nodes[index];
    const int64_t begin = int64_t{node.first_block} * kBlock,
                  end = int64_t{node.end_block} * kBlock;
    V largest(-1);
    for (int64_t at = begin; at < end;) {
      V distances[1][Cloud<N>::kVectors];
      cloud_.measure(&sample, at / kBlock, distances);
      for (const V distance : distances[0]) {
        const auto is_sample =
            hn::RebindMask(typename V::Tag(), (load<Rows>(&cloud_.rows[at]) == Rows(row)).raw);
        const V gap = select({is_sample}, V(-1), at_most(load<V>(&gaps_[at]), distance));
        store(gap, &gaps_[at]);
        largest = at_least(largest, gap), at += V::kLanes;
      }
    }
    largest = hn::MaxOfLanes(typename V::Tag(), largest.raw);
    Rows lowest(INT32_MAX);
    for (int64_t at = begin; at < end; at += V::kLanes) {
      const auto is_largest =
          hn::RebindMask(typename Rows::Tag(), (load<V>(&gaps_[at]) == largest).raw);
      lowest = at_most(lowest, select({is_largest}, load<Rows>(&cloud_.rows[at]), lowest));
    }
    best_[index] = {largest.lane0(), hn::ReduceMin(typename Rows::Tag(), lowest.raw)};
  }

  const N* points_;
  Cloud<N> cloud_;
  std::vector<N> gaps_;
  std::vector<Farthest> best_;  // For each node.
};

template <class N>
void sample(const Tensor& points, const CloudRange& range, int64_t* out) {
  const int64_t dimensions = points.shape[1];
  Sampler<N> sampler(points.as<N>(), dimensions, range);
  int64_t at = range.first_query;
  for (int64_t row; at < range.end_query && (row = sampler.take()) >= 0;) out[at++] = row;
  for (int64_t row = range.first_point; at < range.end_query && row < range.end_point; ++row) {
    if (!is_finite(points.as<N>() + row * dimensions, dimensions)) out[at++] = row;
  }
}

}  // namespace

void farthest_points(Context& context) {
  constexpr int64_t kSamplesPerTask = 256;
  check_sampling(context);
  const Tensor& points = context.input(0);
  const std::vector<CloudRange> ranges = clouds_to_sample(context, context.input(1).indices());
  const int64_t total = ranges.empty() ? 0 : ranges.back().end_query, count = std::ssize(ranges);
  auto* out = static_cast<int64_t*>(context.output(0, {total}));
  parallel_for_allocating(
      context, count, kSamplesPerTask * count / (total + 1) + 1, [&](int64_t begin, int64_t end) {
        for (const CloudRange& range : std::span(ranges).subspan(begin, end - begin)) {
          PointTypes::visit(points.type, [&]<class N>(N) { sample<N>(points, range, out); });
        }
      });
}

ORT_EXT_END_ISA
