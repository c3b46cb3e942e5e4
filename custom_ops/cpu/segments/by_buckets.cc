#include "cpu/segments/by_buckets.h"

#include "cpu/segments/buckets.h"
#include "cpu/segments/subtotals.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kMaxRowBytes = 160;      // Wider rows repay a full sort, by staying in registers.
constexpr int64_t kTableBytes = 24 << 10;  // With its counts.
constexpr int64_t kMaxTableBytes = 64 << 10;  // Where there would be too many buckets.

constexpr int64_t kMaxTasks = 64;

struct Layout {
  RowLayout row;
  int shift;

  explicit Layout(const SegmentPlan& plan) : row(plan) {
    shift = shift_for(kTableBytes);
    if (plan.segments.count >> shift > Buckets::kMaxCount / 8) shift = shift_for(kMaxTableBytes);
  }

  int shift_for(int64_t bytes) const { return std::bit_width<uint64_t>(bytes / row.bytes | 1) - 1; }
  int64_t rows() const { return int64_t{1} << shift; }
  int64_t bytes() const { return table_bytes(row, rows()); }
};

// Whole buckets, or keys [begin, end) of one that is too large for a task.
struct BucketTask {
  int64_t first_bucket, end_bucket;
  int64_t piece = -1, begin = 0, end = 0;  // A piece leaves its table in scratch memory.
};

std::vector<BucketTask> split(const SegmentPlan& plan, const Buckets& buckets, const Layout& layout,
                              int64_t& pieces) {
  const int64_t rows_cost = layout.rows() / 2;  // In messages.
  const int64_t size = std::max(fewest_task_messages(plan.messages.width),
                                (plan.messages.count + buckets.count() * rows_cost) / kMaxTasks);
  const int64_t piece_size = std::max(size, layout.bytes() / 16);  // Two words a message.
  std::vector<BucketTask> tasks;
  for (int64_t bucket = 0, cost = size; bucket < buckets.count(); ++bucket) {
    const int64_t messages = buckets.size(bucket), count = messages / piece_size;
    if (count > 1) {
      for (int64_t i = 0; i < count; ++i) {
        tasks.push_back(
            {bucket, bucket + 1, pieces++, messages * i / count, messages * (i + 1) / count});
      }
      cost = size;
      continue;
    }
    if (cost >= size) tasks.push_back({bucket, bucket}), cost = 0;
    tasks.back().end_bucket = bucket + 1;
    cost += messages + rows_cost;
  }
  return tasks;
}

template <class T, class Reducer>
class BucketReducer {
 public:
  using Number = Compute<T>;

  BucketReducer(Context& context, const SegmentPlan& plan, const Buckets& buckets,
                const Layout& layout, void* out)
      : plan_(plan), buckets_(buckets), layout_(layout), room_(context, plan), out_(out) {}

  void run(Context& context) const {
    int64_t pieces = 0;
    const std::vector<BucketTask> tasks = split(plan_, buckets_, layout_, pieces);
    std::byte* scratch = context.scratch<std::byte>(pieces * layout_.bytes());
    const auto table_of = [&](const BucketTask& task) {
      return table_in(scratch + task.piece * layout_.bytes());
    };

    context.parallel_for(std::ssize(tasks), [&](int64_t index) {
      const BucketTask& task = tasks[index];
      if (task.piece >= 0)
        return accumulate(table_of(task), task.first_bucket, task.begin, task.end);
      alignas(kCacheLine)
          std::byte memory[kMaxTableBytes + kSpareRows * kMaxRowBytes + 2 * kCacheLine];
      for (int64_t bucket = task.first_bucket; bucket < task.end_bucket; ++bucket) {
        accumulate(table_in(memory), bucket, 0, buckets_.size(bucket));
        write(table_in(memory), bucket);
      }
    });

    context.parallel_for(pieces > 0 ? std::ssize(tasks) : 0, [&](int64_t index) {
      const BucketTask& first = tasks[index];
      if (first.piece < 0 || first.begin > 0) return;
      while (++index < std::ssize(tasks) && tasks[index].begin > 0) {
        table_of(first).template absorb<Reducer>(0, table_of(tasks[index]), 0, layout_.rows());
      }
      write(table_of(first), first.first_bucket);
    });
  }

 private:
  Table<Number> table_in(std::byte* memory) const { return {layout_.row, layout_.rows(), memory}; }

  void accumulate(Table<Number> table, int64_t bucket, int64_t begin, int64_t end) const {
    table.template clear<Reducer>();
    const int64_t start = buckets_.start(bucket);
    auto subtotals = room_.for_task(start + begin, start + end);
    const uint64_t last_row = layout_.rows() - 1;
    Buckets::Reader reader(buckets_, bucket, begin, end);
    bool is_first = true;
    for (std::span<const Key> keys = reader.next(); !keys.empty(); keys = reader.next()) {
      const int count = block_size(0, std::ssize(keys));
      IndexBlock slots;
      slots.generate(std::ssize(keys), count,
                     [&](int i) { return keys[i].bits >> kPositionBits & last_row; });
      Sources sources;
      sources.find(plan_, keys, count);
      if (std::exchange(is_first, false)) prefetch_first_rows(sources, count);
      scatter<T, Reducer>(table, plan_.messages, sources, slots, count);
      subtotals.after_block(table, slots, count);
    }
    subtotals.give_back(table);
  }

  // The loop prefetches only from its lead on, and a thin bucket may be shorter than that. For
  // narrow rows the CPU runs far enough ahead by itself.
  HWY_INLINE void prefetch_first_rows(const Sources& sources, int count) const {
    const int64_t row_bytes = plan_.messages.width * sizeof(T);
    for (int i = 0; row_bytes >= kCacheLine / 2 && i < std::min(count, kAhead); ++i) {
      const void* row = offset_by(sources.data, sources.rows.values[i] * row_bytes);
      for (int64_t at = 0; at < row_bytes; at += kCacheLine) prefetch(row, at);
      prefetch(row, row_bytes - 1);
    }
  }

  void write(const Table<Number>& table, int64_t bucket) const {
    const int64_t first = bucket * layout_.rows();
    write_table(Writer<T, Reducer>(plan_, out_), table, first, 0,
                std::min(layout_.rows(), plan_.segments.count - first));
  }

  const SegmentPlan& plan_;
  const Buckets& buckets_;
  const Layout& layout_;
  Subtotals<Number, Reducer> room_;
  void* out_;
};

}  // namespace

bool suits_buckets(const SegmentPlan& plan) {
  constexpr int64_t kMaxRowsPerMessage = 8;  // Every row passes through a table, used or not.
  if (!fits_tables(plan) || plan.segments.count > kMaxRowsPerMessage * plan.messages.count)
    return false;

  const Layout layout(plan);
  return layout.row.bytes <= kMaxRowBytes &&
         plan.segments.count >> layout.shift < Buckets::kMaxCount;
}

void reduce_by_buckets(Context& context, const SegmentPlan& plan, void* out) {
  const Layout layout(plan);
  const Buckets buckets(context, plan, layout.shift);
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    BucketReducer<T, Reducer>(context, plan, buckets, layout, out).run(context);
  });
}

ORT_EXT_END_ISA
