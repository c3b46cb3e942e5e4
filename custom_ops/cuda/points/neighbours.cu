// A thread for each query searches the tree twice: to count its neighbours, and to list them.
#include "ops/neighbours.h"

#include "cuda/kernels.h"
#include "cuda/points/box_tree.cuh"

namespace ort_ext::cuda {
namespace {

template <class N>
struct Search {
  BoxTree<N> tree;
  Points<N> queries;
  IndexArray point_batch, query_batch;
  int64_t k;
  N squared_radius;
  bool are_own_queries, excludes_self;

  // Queries that are near each other in the tree take the same paths, so they share a warp.
  ORT_EXT_DEVICE int64_t own_query() const {
    return are_own_queries ? tree.row_at(thread_index()) : thread_index();
  }

  template <class Offer>
  ORT_EXT_DEVICE void run(int64_t query, Candidate<N>& limit, Offer offer) const {
    limit = {squared_radius, -1};
    if (!queries.is_finite(query)) return;
    const Span cloud =
        rows_of_cloud(point_batch, tree.points.count, query_batch ? query_batch[query] : 0);
    tree.search(queries[query], cloud, limit, [&](Candidate<N> point) {
      if (!excludes_self || point.row != query) offer(point);
    });
  }
};

template <class N>
__global__ void count_neighbours(Search<N> search, int64_t* counts) {
  if (thread_index() >= search.queries.count) return;
  const int64_t query = search.own_query();
  int64_t count = 0;
  Candidate<N> limit;
  search.run(query, limit, [&](Candidate<N>) {
    if (++count == search.k) limit.distance = -1;
  });
  counts[query] = count;
}

// Puts `item` in place of the farthest, which is the heap's first.
template <class N>
ORT_EXT_DEVICE void replace_farthest(Candidate<N>* heap, int64_t size, Candidate<N> item) {
  int64_t hole = 0;
  for (int64_t child = 1; child < size; hole = child, child = 2 * hole + 1) {
    child += child + 1 < size && heap[child] < heap[child + 1];
    if (!(item < heap[child])) break;
    heap[hole] = heap[child];
  }
  heap[hole] = item;
}

template <class N>
__global__ void list_neighbours(Search<N> search, const int64_t* starts, Candidate<N>* heaps,
                                int64_t* query_ids, int64_t* point_ids) {
  if (thread_index() >= search.queries.count) return;
  const int64_t query = search.own_query(), start = starts[query],
                count = starts[query + 1] - start;
  if (count == 0) return;
  Candidate<N>*heap = heaps + start, limit;
  for (int64_t i = 0; i < count; ++i) heap[i] = {search.squared_radius, -1};
  search.run(query, limit, [&](Candidate<N> point) {
    replace_farthest(heap, count, point);
    limit = heap[0];
  });
  for (int64_t last = count - 1; last >= 0; --last) {
    query_ids[start + last] = query, point_ids[start + last] = heap[0].row;
    replace_farthest(heap, last, heap[last]);
  }
}

template <class N>
void find(Context& context, Stream& stream, const NeighbourPlan& plan) {
  const bool are_own_queries = &plan.queries == &plan.points;
  const IndexArray point_batch = context.input(1).indices();
  const Search<N> search = {build_box_tree(stream, Points<N>(plan.points), point_batch),
                            Points<N>(plan.queries),
                            point_batch,
                            are_own_queries ? point_batch : context.input(4).indices(),
                            plan.k,
                            static_cast<N>(plan.squared_radius),
                            are_own_queries,
                            plan.excludes_self};
  const int64_t queries = search.queries.count;
  int64_t* starts = stream.zeroed_scratch<int64_t>(queries + 1);
  stream.launch(count_neighbours<N>, thread_for_each(queries), search, starts);
  exclusive_sum(stream, starts, queries + 1);
  const int64_t pairs = stream.read(starts + queries);
  auto *query_ids = static_cast<int64_t*>(context.output(0, {pairs})),
       *point_ids = static_cast<int64_t*>(context.output(1, {pairs}));
  stream.launch(list_neighbours<N>, thread_for_each(queries), search, starts,
                stream.scratch<Candidate<N>>(pairs), query_ids, point_ids);
}

}  // namespace

void neighbours(Context& context, Stream& stream) {
  const NeighbourPlan plan = plan_neighbours(context);
  const Tensor &point_batch = context.input(1), &query_batch = context.input(4);
  const bool has_queries =
      !clouds_to_search(plan, stream.on_host(point_batch.indices(), point_batch.size()),
                        stream.on_host(query_batch.indices(), query_batch.size()))
           .empty();
  if (has_queries && plan.k > 0) {
    PointTypes::visit(plan.points.type, [&]<class N>(N) { find<N>(context, stream, plan); });
  } else {
    for (const size_t output : {0, 1}) context.output(output, {0});
  }
}

}  // namespace ort_ext::cuda
