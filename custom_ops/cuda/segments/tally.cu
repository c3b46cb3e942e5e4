#include "cuda/segments/tally.h"

#include "cuda/segments/cells.cuh"
#include "cuda/segments/integer_forms.cuh"
#include "cuda/team.cuh"

namespace ort_ext::cuda {
namespace {

constexpr int kBatch = 4;

// What kernels tell each other and the host. It starts as zeros.
struct Report {
  unsigned largest;  // The bits of the largest magnitude in a sample.
  unsigned failed;
};

// One column of one message.
template <class Number>
struct Item {
  int segment, column;  // The segment is negative if there is nothing to add.
  Number value;
};

// Items [begin, end) of the messages first, first + step and so on. Small numbers divide quicker.
struct Window {
  int64_t first, step;
  unsigned begin, end;
};

template <class T>
struct Tally {
  using Number = Compute<T>;
  using Batch = Item<Number>[kBatch];

  Messages messages;
  Segments segments;
  Finish finish;
  Divisor width, messages_per_weight;
  int fixed_bits;
  Table table = {};
  Report* report;
  const Cell* tops = nullptr;  // If set, e^(value - top) is summed in place of each value.

  Tally(Stream& stream, const SegmentPlan& plan, Finish finish)
      : messages(plan.messages),
        segments(plan.segments),
        finish(finish),
        width(messages.width),
        messages_per_weight(messages.messages_per_weight),
        fixed_bits(63 - bits_for(messages.count)) {
    table.outputs = static_cast<int>(segments.count * messages.width);
    table.sums = !finish.orders();
    int cells = table.outputs;
    if (!kIsInteger<Number> && table.sums) table.fractions = std::exchange(cells, 2 * cells);
    // A float's rank shows by itself that there was a message.
    if (finish.needs_count() && (table.sums || kIsInteger<Number>)) {
      table.counts = std::exchange(cells, cells + segments.count);
    }
    static_assert(sizeof(Report) == sizeof(Cell));
    table.cells = stream.zeroed_scratch<Cell>(cells + 1);
    report = reinterpret_cast<Report*>(table.cells + cells);
  }

  ORT_EXT_INLINE int64_t items() const { return messages.count * messages.width; }

  ORT_EXT_DEVICE FixedPoint fixed_point() const {
    return {fixed_bits, tops ? 1.f : scalar::same_bits<float>(report->largest)};
  }
  ORT_EXT_DEVICE Ranking<Number> ranking() const { return {finish.reduction == Reduction::kMin}; }

  ORT_EXT_DEVICE int cell_of(const Item<Number>& item) const {
    return item.segment * static_cast<int>(messages.width) + item.column;
  }

  ORT_EXT_DEVICE Window window_of_block(int size) const {
    const int64_t begin = int64_t{blockIdx.x} * size;
    const auto column = static_cast<unsigned>(width.remainder(begin));
    return {width.quotient(begin), 1, column,
            column + static_cast<unsigned>(at_most<int64_t>(size, items() - begin))};
  }

  // Every kBlock-th item of the window from `at`. False if an id or an index is bad.
  ORT_EXT_DEVICE bool load(Window window, unsigned at, Batch& batch) const {
    const auto columns = static_cast<unsigned>(messages.width);
    int64_t from[kBatch], ids[kBatch], rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned item = at_most(at + i * kBlock, window.end - 1);
      rows[i] = from[i] = window.first + item / columns * window.step;
      batch[i].column = item % columns;
    }
    look_up(segments.ids, from, ids);
    look_up(messages.indices, from, rows);
    bool good = true;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!is_below(ids[i], segments.count) || !is_below(rows[i], messages.rows)) [[unlikely]] {
        ids[i] = segments.segment_for(ids[i]), rows[i] = messages.row_for(rows[i]);
        good &= ids[i] >= 0 && rows[i] >= 0;
        if (!good || ids[i] == segments.count) ids[i] = -1, rows[i] = 0;
      }
      batch[i].segment = at + i * kBlock < window.end ? static_cast<int>(ids[i]) : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i].value =
          widen(static_cast<const T*>(messages.data)[rows[i] * columns + batch[i].column]);
    }
    if (!messages.weighted) return good;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const T* weights = static_cast<const T*>(messages.weights) +
                         messages_per_weight.quotient(from[i]) * messages.weights_per_message;
      const unsigned head = batch[i].column / static_cast<unsigned>(messages.columns_per_weight);
      batch[i].value = multiply(batch[i].value, widen(weights[head]));
    }
    return good;
  }

  // The cells of a batch's items in another array.
  ORT_EXT_DEVICE void read_cells(const Cell* cells, const Batch& batch,
                                 Cell (&found)[kBatch]) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) found[i] = cells[at_least(cell_of(batch[i]), 0)];
  }

  ORT_EXT_DEVICE float float_sum(int64_t output) const {
    return fixed_point().join(table.cells[output], table.cells[table.fractions + output]);
  }

 private:
  ORT_EXT_DEVICE static bool is_below(uint64_t index, uint64_t limit) { return index < limit; }
};

// The sample only places the fixed point. A sum that fits is exact wherever that is.
template <class T>
__global__ void __launch_bounds__(kBlock, 4)
    sample_items(Tally<T> tally, Window sample, Team block) {
  typename Tally<T>::Batch batch;
  tally.load(sample, blockIdx.x * kBlock * kBatch + threadIdx.x, batch);
  float largest = 0;
#pragma unroll
  for (const auto& item : batch) {
    if (item.segment >= 0) largest = at_least(largest, magnitude(item.value));
  }
  largest = block.merge(largest, 0.f, [](float a, float b) { return at_least(a, b); });
  if (threadIdx.x == 0) atomicMax(&tally.report->largest, scalar::same_bits<unsigned>(largest));
}

template <class T>
__global__ void __launch_bounds__(kBlock, 4) add_items(Tally<T> tally, int window_size) {
  constexpr bool kFloats = !kIsInteger<Compute<T>>;
  __shared__ Cache cache;
  cache.clear();
  const Table& table = tally.table;
  const Window window = tally.window_of_block(window_size);
  [[maybe_unused]] const FixedPoint fixed_point = tally.fixed_point();
  bool good = true;
#pragma unroll 1
  for (unsigned at = window.begin + threadIdx.x; at < window.end; at += kBlock * kBatch) {
    typename Tally<T>::Batch batch;
    good &= tally.load(window, at, batch);
    if constexpr (kFloats) {
      if (tally.tops) {
        Cell tops[kBatch];
        tally.read_cells(tally.tops, batch, tops);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          batch[i].value = exponential(batch[i].value - tally.ranking().number(tops[i])).value();
        }
      }
    }
#pragma unroll
    for (const auto& item : batch) {
      if (item.segment < 0) continue;
      const int cell = tally.cell_of(item);
      if (table.counts && item.column == 0) cache.update(table, table.counts + item.segment, 1);
      if (!table.sums) {
        cache.update(table, cell, tally.ranking().rank(item.value));
      } else if constexpr (kFloats) {
        const auto [whole, fraction, exact] = fixed_point.split(item.value);
        // One term of a softmax is 1, beside which the lost bits of the others are nothing.
        good &= exact || (tally.tops && !is_nan(item.value));
        if (whole != 0) cache.update(table, cell, whole);
        if (fraction != 0) cache.update(table, table.fractions + cell, fraction);
      } else {
        cache.update(table, cell, item.value);
      }
    }
  }
  cache.flush(table);
  if (__syncthreads_or(!good) && threadIdx.x == 0) atomicOr(&tally.report->failed, 1u);
}

template <class T>
void add_all(Stream& stream, const Tally<T>& tally) {
  // A larger window spreads the cost of the cache, once there are blocks enough.
  constexpr int64_t kBlocksWanted = 1024, kMostBatches = 8, kSmallest = kBlock * kBatch;
  const auto size = static_cast<int>(
      kSmallest * std::min(divide_up(tally.items(), kBlocksWanted * kSmallest), kMostBatches));
  stream.launch(add_items<T>, {divide_up(tally.items(), size)}, tally, size);
}

template <class T>
__global__ void write_totals(Tally<T> tally, const T* base, T* out) {
  using Number = Compute<T>;
  const Table& table = tally.table;
  const int64_t at = thread_index();
  if (at >= table.outputs) return;
  const Cell cell = table.cells[at];
  const int64_t count =
      table.counts ? table.cells[table.counts + tally.width.quotient(at)] : cell != 0;
  visit_reducer(tally.finish.reduction, [&]<class Reducer>(Reducer) {
    Number total = Reducer::template identity<Number>();
    if (!table.sums) {
      if (cell != 0) total = tally.ranking().number(cell);
    } else if constexpr (kIsInteger<Number>) {
      total = static_cast<Number>(cell);
    } else {
      total = tally.float_sum(at);
    }
    const Number start = base ? widen(base[at]) : Number(0);
    total = finish<Reducer, T>(tally.finish, total, count_as<Number>(count), start);
    if (!tally.report->failed) out[at] = narrow<T>(total);
  });
}

// What a score needs of its segment, in the room of one cell.
struct Normalizer {
  float top, scale;
};

template <class T>
__global__ void make_normalizers(Tally<T> sums) {
  const int64_t at = thread_index();
  if (at >= sums.table.outputs) return;
  const Normalizer normalizer = {sums.ranking().number(sums.tops[at]), 1 / sums.float_sum(at)};
  sums.table.cells[at] = scalar::same_bits<Cell>(normalizer);
}

template <class T>
__global__ void __launch_bounds__(kBlock, 4) write_softmax(Tally<T> sums, T* out) {
  const Window window = sums.window_of_block(kBlock * kBatch);
  typename Tally<T>::Batch batch;
  Cell normalizers[kBatch];
  sums.load(window, window.begin + threadIdx.x, batch);
  sums.read_cells(sums.table.cells, batch, normalizers);
  if (sums.report->failed) return;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const auto [top, scale] = scalar::same_bits<Normalizer>(normalizers[i]);
    const float share =
        batch[i].segment < 0 ? 0 : exponential(batch[i].value - top).value() * scale;
    const int64_t at = (int64_t{blockIdx.x} * kBatch + i) * kBlock + threadIdx.x;
    if (at < sums.items()) out[at] = narrow<T>(share);
  }
}

using TalliedFloats = Types<float, Float16, BFloat16>;

}  // namespace

bool suits_tally(const SegmentPlan& plan, int passes) {
  // The engine's sort costs as much as the atomics of about this many items, and more a message.
  constexpr int64_t kItemsPerSort = 6 << 20, kItemsPerSortedMessage = 4;
  constexpr int64_t kSmallOutput = 2 << 20, kOutputsPerMessage = 2;
  const Messages& messages = plan.messages;
  const bool is_possible = plan.segments.ids && plan.finish.reduction != Reduction::kProd &&
                           compute_size_of(plan.type) == sizeof(unsigned) &&
                           !plan.has_large_output() && !plan.hints.are_sorted &&
                           !plan.hints.are_checked;
  if (!is_possible ||
      std::min({plan.segments.count, messages.count, messages.rows, messages.width}) <= 0)
    return false;
  return plan.segments.count * messages.width <=
             std::max(kSmallOutput, kOutputsPerMessage * messages.count) &&
         messages.width * passes <= kItemsPerSortedMessage + kItemsPerSort / messages.count;
}

bool try_tallied_reduction(Stream& stream, const SegmentPlan& plan, void* out) {
  constexpr int64_t kSampledItems = 1 << 16;
  const Report* report = nullptr;
  TalliedFloats::With<int32_t>::visit(plan.type, [&]<class T>(T) {
    const Tally<T> tally(stream, plan, plan.finish);
    if constexpr (!kIsInteger<Compute<T>>) {
      const int64_t step = divide_up(tally.items(), kSampledItems);
      const auto size =
          static_cast<unsigned>(divide_up(plan.messages.count, step) * plan.messages.width);
      if (tally.table.sums) {
        stream.launch(sample_items<T>, {divide_up(size, kBlock * kBatch)}, tally,
                      Window{0, step, 0, size}, Team(0, kBlockBits));
      }
    }
    add_all(stream, tally);
    stream.launch(write_totals<T>, thread_for_each(tally.table.outputs), tally,
                  static_cast<const T*>(plan.base), static_cast<T*>(out));
    report = tally.report;
  });
  return !stream.is_captured() && !stream.read(report).failed;
}

bool try_tallied_softmax(Stream& stream, const SegmentPlan& plan, void* out) {
  const Report* report = nullptr;
  TalliedFloats::visit(plan.type, [&]<class T>(T) {
    const Tally<T> tops(stream, plan, {Reduction::kMax});
    add_all(stream, tops);
    Tally<T> sums(stream, plan, {Reduction::kSum});
    sums.tops = tops.table.cells;
    add_all(stream, sums);
    stream.launch(make_normalizers<T>, thread_for_each(sums.table.outputs), sums);
    stream.launch(write_softmax<T>, {divide_up(sums.items(), kBlock * kBatch)}, sums,
                  static_cast<T*>(out));
    report = sums.report;
  });
  return !stream.is_captured() && !stream.read(report).failed;
}

}  // namespace ort_ext::cuda
