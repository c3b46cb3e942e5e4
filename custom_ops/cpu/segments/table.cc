#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA
namespace {

// Sends the messages of a frequent row to the spare ones. False if it finds no such row.
bool spread_hot_row(int32_t* slots, int count, int32_t first_spare, int32_t& hot_row) {
  constexpr int kSample = 48;
  if (count < kSample) return false;
  const auto votes_for = [slots](int32_t candidate) {
    int votes = 0;
    for (int i = 0; i < kSample; ++i) votes += slots[i] == candidate;
    return votes;
  };
  // The last winner defends its title against one challenger.
  const int held = votes_for(hot_row), challenged = votes_for(slots[count - 1]);
  if (challenged > held) hot_row = slots[count - 1];
  if (std::max(held, challenged) < kSample / 8) return false;

  const int32_t hot = hot_row;
  for (int i = 0; i < count; ++i) {
    slots[i] = slots[i] == hot ? first_spare + (i & (kSpareRows - 1)) : slots[i];
  }
  return true;
}

// How each vector of a row finds its weights: it loads a few, and repeats each over its head.
template <class V>
struct HeadLookup {
  using Index = hwy::MakeSigned<Lane<V>>;

  int32_t first[kPanel / V::kLanes], count[kPanel / V::kLanes];
  Index lane[kPanel];

  explicit HeadLookup(const Messages& messages) {
    int32_t head = 0;
    for (int64_t column = 0, left = messages.columns_per_weight;
         column < round_up(messages.width, V::kLanes); ++column) {
      const int64_t k = column / V::kLanes;
      if (column % V::kLanes == 0) first[k] = head;
      lane[column] = head - first[k];
      count[k] = head - first[k] + 1;
      if (--left == 0 && column + 1 < messages.width) ++head, left = messages.columns_per_weight;
    }
  }

  template <class T>
  HWY_INLINE V weights(const T* own, int64_t at) const {
    const int64_t k = at / V::kLanes;
    const V few = load_first<V>(own + first[k], count[k]);
    return hn::TableLookupLanes(few.raw, hn::SetTableIndices(typename V::Tag(), lane + at));
  }
};

// With kOneVector, a row fits in V.
template <class T, class Reducer, class V, bool kOneVector, Weighting kWeighting>
void scatter_rows(const Table<Compute<T>>& table, const Messages& messages, const Sources& sources,
                  const int32_t* slots, int count) {
  constexpr bool kWeighted = kWeighting != Weighting::kNone;
  const int64_t width = table.width, stride = table.stride;
  const int64_t whole = kOneVector ? 0 : width / V::kLanes * V::kLanes, rest = width - whole;
  const int ahead =
      static_cast<int>(std::clamp<int64_t>(8192 / (width * sizeof(T)), 4, Sources::kAhead));
  const T* data = static_cast<const T*>(messages.data);
  const T* weights = static_cast<const T*>(messages.weights);
  Compute<T>* const totals = table.totals;
  const bool is_far =
      table.rows * stride * sizeof(*totals) > kSecondLevelCacheBytes * (kOneVector ? 4 : 1);
  const auto lookup = [&]() HWY_ATTR {
    if constexpr (kWeighting == Weighting::kPerHead)
      return HeadLookup<V>(messages);
    else
      return 0;
  }();

  for (int i = 0; i < count; ++i) {
    const T *row = data + sources.row[i] * width, *next = data + sources.row[i + ahead] * width;
    Compute<T>* to = totals + slots[i] * stride;
    if (!kOneVector || is_far) {
      for (const void* array : sources.upcoming) prefetch(array, i * sizeof(int64_t));
    }
    if (is_far) {
      const Compute<T>* later = totals + slots[std::min(i + ahead, count - 1)] * stride;
      for (int64_t at = 0; at < (kOneVector ? 1 : stride); at += kCacheLine / sizeof(*later))
        prefetch(later + at);
    }
    const T *own = weights, *next_weights = weights;
    V weight(0);
    if constexpr (kWeighted) {
      own += sources.first_weight[i], next_weights += sources.first_weight[i + ahead];
      prefetch(next_weights);
      if constexpr (kWeighting == Weighting::kPerMessage) weight = broadcast<V>(*own);
    }
    const auto weight_at = [&](int64_t at) HWY_ATTR {
      if constexpr (kWeighting == Weighting::kPerHead) {
        prefetch(next_weights + lookup.first[at / V::kLanes]);
        weight = lookup.weights(own, at);
      }
      return weight;
    };
    for (int64_t at = 0; at < whole; at += V::kLanes) {
      prefetch(next + at);
      const V total = load<V>(to + at), x = load<V>(row + at);
      store(kWeighted ? combine_weighted<Reducer>(total, x, weight_at(at))
                      : Reducer::combine(total, x),
            to + at);
    }
    // For the narrowest rows, the CPU runs far enough ahead by itself.
    if (!kOneVector || V::kLanes > 4 || is_far) prefetch(next + width - 1);
    if (kOneVector || rest > 0) {
      if (!kOneVector) prefetch(next + whole);
      // A whole vector is stored, since a masked store could not be forwarded to the next load.
      V x = load_first<V>(row + whole, rest);
      if (kWeighted) x = x * weight_at(whole);
      if (kWeighted || !std::is_same_v<Reducer, Sum>) {
        x = select(V::first(rest), x, Reducer::template identity<V>());
      }
      store(Reducer::combine(load<V>(to + whole), x), to + whole);
    }
  }
}

template <class T, class Reducer, class V, bool kOneVector>
void scatter_weighted(const Table<Compute<T>>& table, const Messages& messages,
                      const Sources& sources, const int32_t* slots, int count) {
  const auto loop = !messages.weighted ? scatter_rows<T, Reducer, V, kOneVector, Weighting::kNone>
                    : messages.weights_per_message == 1
                        ? scatter_rows<T, Reducer, V, kOneVector, Weighting::kPerMessage>
                        : scatter_rows<T, Reducer, V, false, Weighting::kPerHead>;
  loop(table, messages, sources, slots, count);
}

template <class T, class Reducer>
void scatter_scalars(Compute<T>* totals, const Messages& messages, const Sources& sources,
                     const int32_t* slots, int count) {
  alignas(kCacheLine) Compute<T> buffer[kBlock];
  const Compute<T>* values = buffer;
  if (!kIsHalf<T> && sources.is_contiguous && !messages.weighted) {
    values = static_cast<const Compute<T>*>(messages.data) + sources.row[0];
  } else {
    read_scalars<T>(messages, sources, count, buffer);
  }
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) totals[slots[i]] = Reducer::combine(totals[slots[i]], values[i]);
}

// In place. The stride is 4 or 8.
template <class Number>
void remove_padding(Number* rows, int64_t count, int64_t width, int64_t stride) {
  using V = VectorOf<Number, 4>;
  for (int64_t i = 1; i < count; ++i) {
    for (int64_t at = 0; at < stride; at += V::kLanes) {
      store(load<V>(rows + i * stride + at), rows + i * width + at);
    }
  }
}

}  // namespace

template <class T, class Reducer>
void scatter(Table<Compute<T>>& table, const Messages& messages, const Sources& sources,
             int32_t* slots, int count) {
  using Narrow = VectorOf<T, 4>;
  using Middle = VectorOf<T, 8>;
  const int64_t spare = table.rows;
  const bool spread = spread_hot_row(slots, count, static_cast<int32_t>(spare), table.hot_row);
  if (table.width == 1) {
    scatter_scalars<T, Reducer>(table.totals, messages, sources, slots, count);
  } else if (table.width <= Narrow::kLanes) {
    scatter_weighted<T, Reducer, Narrow, true>(table, messages, sources, slots, count);
  } else if (table.width <= Middle::kLanes) {
    scatter_weighted<T, Reducer, Middle, true>(table, messages, sources, slots, count);
  } else {
    scatter_weighted<T, Reducer, VectorOf<T>, false>(table, messages, sources, slots, count);
  }
  if (uint32_t* counts = table.counts) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) ++counts[slots[i]];
  }
  if (spread) {
    for (int half = kSpareRows / 2; half > 0; half /= 2) {
      table.template absorb<Reducer>(spare, table, spare + half, half);
    }
    table.template absorb<Reducer>(table.hot_row, table, spare, 1);
    table.template clear<Reducer>(spare, spare + kSpareRows);
  }
}

template <class T, class Reducer>
void write_table(const Writer<T, Reducer>& writer, const Table<Compute<T>>& table,
                 int64_t first_segment, int64_t first, int64_t end) {
  const int64_t width = table.width;
  if (table.stride == width && !table.counts) {
    writer.write_elements((first_segment + first) * width, (end - first) * width, table.row(first),
                          nullptr);
  } else if (width <= 8) {
    if (table.stride != width) remove_padding(table.row(first), end - first, width, table.stride);
    const uint32_t* counts = table.counts ? table.counts + first : nullptr;
    writer.write_narrow_rows(first_segment + first, end - first, table.row(first), counts);
  } else {
    for (int64_t i = first; i < end; ++i) {
      writer.write_row(first_segment + i, {0, width}, table.row(i),
                       table.counts ? table.counts[i] : 0);
    }
  }
  writer.flush();
}

#define ORT_EXT_INSTANTIATE(T, Reducer)                                                            \
  template void scatter<T, Reducer>(Table<Compute<T>>&, const Messages&, const Sources&, int32_t*, \
                                    int);                                                          \
  template void write_table(const Writer<T, Reducer>&, const Table<Compute<T>>&, int64_t, int64_t, \
                            int64_t);
#define ORT_EXT_INSTANTIATE_REDUCERS(T) \
  ORT_EXT_INSTANTIATE(T, Sum)           \
  ORT_EXT_INSTANTIATE(T, Product) ORT_EXT_INSTANTIATE(T, Minimum) ORT_EXT_INSTANTIATE(T, Maximum)

ORT_EXT_INSTANTIATE_REDUCERS(float)
ORT_EXT_INSTANTIATE_REDUCERS(double)
ORT_EXT_INSTANTIATE_REDUCERS(Float16)
ORT_EXT_INSTANTIATE_REDUCERS(BFloat16)
ORT_EXT_INSTANTIATE_REDUCERS(int32_t)
ORT_EXT_INSTANTIATE_REDUCERS(int64_t)

ORT_EXT_END_ISA
