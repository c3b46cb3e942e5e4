#include <deque>
#include <mutex>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/points/shortlist.h"

ORT_EXT_BEGIN_ISA
namespace {

// A query's neighbours, in the list of the task that found them.
struct Found {
  const std::vector<int32_t>* list;
  int64_t first, count;
};

template <class N>
class Searcher {
  using V = VectorOf<N>;
  static constexpr int kAtOnce = Cloud<N>::kVectors > 2 ? 2 : 4;

 public:
  Searcher(const NeighbourPlan& plan, Found* found, std::vector<int32_t>& list)
      : plan_(plan),
        reach_(std::nextafter(static_cast<N>(plan.squared_radius), N(-1))),
        found_(found),
        list_(list),
        shortlists_(kAtOnce, Shortlist<N>(plan.k)) {}

  void search(const Cloud<N>& cloud, std::span<const int32_t> queries) {
    if (!cloud.has_tree()) return scan(cloud, queries);
    std::span<const typename Cloud<N>::Row> previous;
    for (const int32_t query : queries) {
      const N* at = point(plan_.queries, query);
      shortlists_[0].restart(first_limit(at, query, previous), plan_.excludes_self ? query : -1);
      if (is_finite(at, plan_.dimensions)) descend(cloud, at, 0);
      note(query, previous = shortlists_[0].finish());
      previous_query_ = query;
    }
  }

 private:
  const N* point(const Tensor& all, int64_t row) const {
    return all.as<N>() + row * plan_.dimensions;
  }

  void note(int32_t query, auto rows) {
    found_[query] = {&list_, std::ssize(list_), std::ssize(rows)};
    list_.insert(list_.end(), rows.begin(), rows.end());
  }

  // Queries come in the tree's order, so the last one's neighbours are near this one too.
  N first_limit(const N* at, int32_t query, auto previous) const {
    using One = VectorOf<N, 1>;
    if (std::ssize(previous) < plan_.k) return reach_;
    One farthest(0);
    for (const auto row : previous) {
      const N* other =
          point(plan_.points, plan_.excludes_self && row == query ? previous_query_ : row);
      One total(0);
      for (int64_t axis = 0; axis < plan_.dimensions; ++axis) {
        const One gap(other[axis] - at[axis]);
        total = mul_add(gap, gap, total);
      }
      farthest = at_least(farthest, total);
    }
    return std::min(reach_, farthest.lane0());
  }

  void descend(const Cloud<N>& cloud, const N* query, int32_t index) {
    const auto& node = cloud.nodes[index];
    for (int64_t block = node.first_block; block < node.end_block; ++block) {
      V distances[1][Cloud<N>::kVectors];
      cloud.measure(&query, block, distances);
      shortlists_[0].offer(distances[0], cloud.rows.data() + block * Cloud<N>::kBlock);
    }
    if (!node.second_child) return;
    const auto way_to = [&](int32_t child) HWY_ATTR {
      return std::tuple(cloud.distance_to_box(query, child), cloud.nodes[child].lowest_row, child);
    };
    auto near = way_to(index + 1), far = way_to(node.second_child);
    if (far < near) std::swap(near, far);
    for (const auto& [distance, lowest_row, child] : {near, far}) {
      if (!shortlists_[0].rules_out(distance, lowest_row)) descend(cloud, query, child);
    }
  }

  // Several queries share each load. A query that is not finite is no nearer than infinity.
  void scan(const Cloud<N>& cloud, std::span<const int32_t> queries) {
    for (size_t first = 0; first < queries.size(); first += kAtOnce) {
      const N* at[kAtOnce];
      for (int q = 0; q < kAtOnce; ++q) {
        const int32_t query = queries[std::min(first + q, queries.size() - 1)];
        at[q] = point(plan_.queries, query);
        shortlists_[q].restart(reach_, plan_.excludes_self ? query : -1);
      }
      for (int64_t block = 0; block < cloud.nodes[0].end_block; ++block) {
        V distances[kAtOnce][Cloud<N>::kVectors];
        cloud.measure(at, block, distances);
#pragma GCC unroll 4
        for (int q = 0; q < kAtOnce; ++q)
          shortlists_[q].offer(distances[q], cloud.rows.data() + block * Cloud<N>::kBlock);
      }
      for (size_t q = 0; q < kAtOnce && first + q < queries.size(); ++q)
        note(queries[first + q], shortlists_[q].finish());
    }
  }

  const NeighbourPlan& plan_;
  N reach_;
  Found* found_;
  std::vector<int32_t>& list_;
  std::vector<Shortlist<N>> shortlists_;
  int32_t previous_query_ = 0;
};

// Lists the cloud's queries, with those that are near one another side by side.
template <class N>
void order_queries(const NeighbourPlan& plan, const Cloud<N>& cloud, const CloudRange& range,
                   int32_t* order) {
  const std::span own(order + range.first_query, order + range.end_query);
  std::iota(own.begin(), own.end(), static_cast<int32_t>(range.first_query));
  if (!cloud.has_tree()) return;
  const N* queries = plan.queries.as<N>();
  std::vector<int32_t> finite, others;
  for (const int32_t query : own) {
    (is_finite(queries + query * plan.dimensions, plan.dimensions) ? finite : others)
        .push_back(query);
  }
  if (&plan.queries == &plan.points) {
    std::ranges::copy_if(cloud.rows, finite.begin(), [](auto row) { return row >= 0; });
  } else if (!finite.empty()) {
    build_kd_tree(queries, plan.dimensions, finite, Cloud<N>::kLeafSize);
  }
  std::ranges::copy(others, std::ranges::copy(finite, own.begin()).out);
}

template <class N>
void search(Context& context, const NeighbourPlan& plan, const std::vector<CloudRange>& ranges) {
  constexpr int64_t kPointsPerTask = 4096, kQueriesPerTask = 64;
  const int64_t queries = plan.k > 0 ? plan.queries.shape[0] : 0,
                count = queries > 0 ? std::ssize(ranges) : 0;
  std::vector<Cloud<N>> clouds(count);
  int32_t* order = context.scratch<int32_t>(queries);
  const int64_t grain = std::max<int64_t>(kPointsPerTask * count / (plan.points.shape[0] + 1), 1);
  parallel_for_allocating(context, count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      clouds[i] = Cloud<N>(plan.points.as<N>(), plan.dimensions, ranges[i]);
      order_queries(plan, clouds[i], ranges[i], order);
    }
  });

  Found* found = context.scratch<Found>(queries);
  std::deque<std::vector<int32_t>> lists;
  std::mutex mutex;
  parallel_for_allocating(context, queries, kQueriesPerTask, [&](int64_t begin, int64_t end) {
    std::unique_lock lock(mutex);
    std::vector<int32_t>& list = lists.emplace_back();
    lock.unlock();
    Searcher<N> searcher(plan, found, list);
    auto range = std::ranges::upper_bound(ranges, begin, {}, &CloudRange::end_query);
    for (; range != ranges.end() && range->first_query < end; ++range) {
      searcher.search(clouds[range - ranges.begin()], {order + std::max(begin, range->first_query),
                                                       order + std::min(end, range->end_query)});
    }
  });

  int64_t *starts = context.scratch<int64_t>(queries), total = 0;
  for (int64_t query = 0; query < queries; ++query)
    starts[query] = std::exchange(total, total + found[query].count);
  auto* query_ids = static_cast<int64_t*>(context.output(0, {total}));
  auto* point_ids = static_cast<int64_t*>(context.output(1, {total}));
  context.parallel_for_ranges(queries, kPointsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      const Found &own = found[query], &later = found[std::min(query + 8, end - 1)];
      prefetch(later.list->data(), later.first * sizeof(int32_t));
      std::fill_n(query_ids + starts[query], own.count, query);
      std::copy_n(own.list->begin() + own.first, own.count, point_ids + starts[query]);
    }
  });
}

}  // namespace

void neighbours(Context& context) {
  const NeighbourPlan plan = plan_neighbours(context);
  const auto ranges =
      clouds_to_search(plan, context.input(1).indices(), context.input(4).indices());
  PointTypes::visit(plan.points.type, [&]<class N>(N) { search<N>(context, plan, ranges); });
}

ORT_EXT_END_ISA
