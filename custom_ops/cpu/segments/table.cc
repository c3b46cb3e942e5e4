#include "cpu/segments/table.h"

#include "cpu/segments/scatter_loops.h"

ORT_EXT_BEGIN_ISA
namespace {

// Whether a row takes much of the block. The last winner defends its title against one challenger.
bool find_hot_row(const uint64_t* slots, int count, uint64_t rows, uint64_t& hot_row) {
  using V = VectorOf<uint64_t>;
  constexpr int kSample = 48;
  if (count < kSample) return false;
  const uint64_t challenger = slots[count - 1];
  int held = 0, challenged = 0;
  for (int i = 0; i < kSample; i += V::kLanes) {
    const V sample = load<V>(slots + i * count / kSample);
    held += (sample == V(hot_row)).count();
    challenged += (sample == V(challenger)).count();
  }
  if (challenged > held && challenger < rows) hot_row = challenger, held = challenged;
  return held >= kSample / 8;
}

void spread(IndexBlock& slots, int count, uint64_t hot_row, uint64_t first_spare) {
  slots.generate(count + kAhead, count, [=, from = slots.values](int i) {
    return from[i] == hot_row ? first_spare + (i & (kSpareRows - 1)) : from[i];
  });
}

Prefetching choose_prefetching(const RowLayout& table, int64_t table_rows, const Messages& messages,
                               int64_t element_bytes, bool is_contiguous) {
  constexpr int64_t kIdBytes = sizeof(int64_t);
  const int64_t row_bytes = messages.width * element_bytes;
  const int64_t scattered =
      table_rows * table.bytes + (is_contiguous ? 0 : messages.rows * row_bytes);
  const int64_t in_order = messages.count * (kIdBytes + (is_contiguous ? row_bytes : kIdBytes));
  return {outgrows_cache_at_random(scattered), lead_for(row_bytes, scattered),
          in_order > kCacheBytes};
}

// Lays rows that are narrower than a vector end to end, each total with its row's count beside it.
// It writes up to a vector more. `untouched` is what the count's lane holds in an empty row.
template <class Number>
HWY_NOINLINE void unpack_narrow(const Number* rows, int64_t count, RowLayout layout,
                                Number untouched, Number* totals, Number* counts) {
  using V = VectorOf<Number>;
  hwy::MakeSigned<Number> total_lanes[V::kLanes] = {}, count_lanes[V::kLanes] = {};
  int filled = 0;
  for (int row = 0; row < V::kLanes; row += layout.stride) {
    for (int column = 0; column < layout.width; ++column, ++filled) {
      total_lanes[filled] = row + column;
      count_lanes[filled] = (row + layout.width) % V::kLanes;
    }
  }
  const auto total_picks = hn::SetTableIndices(typename V::Tag(), total_lanes);
  const auto count_picks = hn::SetTableIndices(typename V::Tag(), count_lanes);
  for_each_vector<V>(count * layout.stride, [=](auto step) HWY_ATTR {
    const int64_t to = step.at / V::kLanes * filled;
    const V some = step.load(rows);
    store(V(hn::TableLookupLanes(some.raw, total_picks)), totals + to);
    if (layout.counts != Counts::kInLane) return;
    const V lane = hn::TableLookupLanes(some.raw, count_picks);
    store(untouched == 0 ? lane : select(lane == V(0), V(1), V(0)), counts + to);
  });
}

// Likewise for wider rows, whose counts lie apart if there are any.
template <class Number>
HWY_NOINLINE void unpack_wide(const Number* rows, int64_t count, RowLayout layout,
                              const uint32_t* counts_apart, Number* totals, Number* counts) {
  using V = VectorOf<Number>;
  for (int64_t i = 0; i < count; ++i) {
    const V messages(counts_apart ? count_as<Number>(counts_apart[i]) : 0);
    for (int64_t at = 0; at < layout.stride; at += V::kLanes) {
      store(load<V>(rows + i * layout.stride + at), totals + i * layout.width + at);
      if (counts_apart) store(messages, counts + i * layout.width + at);
    }
  }
}

}  // namespace

RowLayout::RowLayout(const SegmentPlan& plan) : width(plan.messages.width) {
  const int64_t number_bytes = compute_size_of(plan.type), lanes = HWY_MAX_BYTES / number_bytes;
  counts = !plan.finish.needs_count() ? Counts::kNone
           : width < lanes            ? Counts::kInLane
                                      : Counts::kApart;
  stride = width >= lanes ? round_up(width, lanes)
                          : std::bit_ceil<uint64_t>(width + (counts == Counts::kInLane));
  bytes = stride * number_bytes + (counts == Counts::kApart ? sizeof(uint32_t) : 0);
}

template <class T, class Reducer>
bool scatter(Table<Compute<T>>& table, const Messages& messages, MessageBlock& located,
             IndexBlock& slots, int count) {
  const int64_t spare = table.rows;
  // The hot row may go by a negative id, as the dropped messages' does.
  using Slots = VectorOf<uint64_t>;
  const bool has_negatives =
      any(load<Slots>(slots.values) > Slots(slots.limit)) || slots.values[count - 1] > slots.limit;
  if (has_negatives && !slots.check()) return false;
  const bool is_hot = find_hot_row(slots.values, count, table.rows, table.hot_row);
  if (is_hot) {
    if (!slots.check()) return false;
    spread(slots, count, table.hot_row, spare);
  }

  const bool in_lane = table.counts == Counts::kInLane;
  const Prefetching prefetching =
      choose_prefetching(table, table.rows, messages, sizeof(T), located.is_contiguous);
  const Scatter<Compute<T>> job = {messages,     located, slots,      table.totals,
                                   table.stride, in_lane, prefetching};
  const auto loop = scatter_loop<T, Reducer>(messages, table.stride);
  for (int64_t done = loop(job, 0, count); done < count; done = loop(job, done, count)) {
    if (!slots.check() || !located.rows.check()) return false;
  }
  if (uint32_t* counts = table.counts_apart) {
    const uint64_t* rows = slots.values;
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) ++counts[rows[i]];
  }

  if (is_hot) {
    for (int half = kSpareRows / 2; half > 0; half /= 2) {
      table.template absorb<Reducer>(spare, table, spare + half, half);
    }
    table.template absorb<Reducer>(table.hot_row, table, spare, 1);
    table.template clear<Reducer>(spare, spare + kSpareRows);
  }
  return true;
}

template <class T, class Reducer>
void write_table(const Sink<T, Reducer>& sink, const Table<Compute<T>>& table,
                 int64_t first_segment, int64_t first, int64_t end) {
  using Number = Compute<T>;
  constexpr int kLanes = VectorOf<T>::kLanes;
  const int64_t width = table.width;
  if (table.stride == width && table.counts == Counts::kNone) {
    return sink.write_elements((first_segment + first) * width, (end - first) * width,
                               table.row(first), nullptr);
  }
  for (const int64_t most = kBufferElements / table.stride; first < end; first += most) {
    const int64_t rows = std::min(most, end - first);
    alignas(kCacheLine) Number totals[kBufferElements + kLanes], counts[kBufferElements + kLanes];
    if (width < kLanes) {
      unpack_narrow(table.row(first), rows, table, Reducer::template identity<Number>(), totals,
                    counts);
    } else {
      const uint32_t* apart = table.counts_apart ? table.counts_apart + first : nullptr;
      unpack_wide(table.row(first), rows, table, apart, totals, counts);
    }
    sink.write_elements((first_segment + first) * width, rows * width, totals, counts);
  }
}

#define ORT_EXT_INSTANTIATE(T, Reducer)                                                          \
  template bool scatter<T, Reducer>(Table<Compute<T>>&, const Messages&, MessageBlock&,          \
                                    IndexBlock&, int);                                           \
  template void write_table(const Sink<T, Reducer>&, const Table<Compute<T>>&, int64_t, int64_t, \
                            int64_t);
#define ORT_EXT_INSTANTIATE_REDUCERS(T) \
  ORT_EXT_INSTANTIATE(T, Sum)           \
  ORT_EXT_INSTANTIATE(T, Minimum) ORT_EXT_INSTANTIATE(T, Maximum)

ORT_EXT_INSTANTIATE_REDUCERS(float)
ORT_EXT_INSTANTIATE_REDUCERS(double)
ORT_EXT_INSTANTIATE_REDUCERS(Float16)
ORT_EXT_INSTANTIATE_REDUCERS(BFloat16)
ORT_EXT_INSTANTIATE_REDUCERS(int32_t)
ORT_EXT_INSTANTIATE_REDUCERS(int64_t)

ORT_EXT_END_ISA
