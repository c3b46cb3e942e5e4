// Brings Sparsemax's rows, along any axis, into one of the two layouts of sparsemax_rows.h.
#include "ops/sparsemax.h"

#include "cpu/kernels.h"
#include "cpu/sparsemax_rows.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kTaskElements = 16 << 10;
constexpr int64_t kShortRow = 16;  // Up to here, reducing across lanes would be most of the work.
constexpr int64_t kTileRow = 256;  // The longest row that a tile on the stack holds.
constexpr int64_t kMaxStridedTasks = 32;

template <class T, template <class> class Function>
class Rows {
 public:
  Rows(Context& context, SparsemaxPlan plan, T* out)
      : context_(context),
        rows_(plan.outer * plan.inner),
        length_(plan.length),
        inner_(plan.inner),
        out_(out) {
    for (size_t i = 0; i < kInputs; ++i) inputs_[i] = context.input(i).as<T>();
  }

  void run() const {
    if (length_ <= (inner_ == 1 ? kShortRow : kTileRow)) return run_tiles();
    if (inner_ > 1) return run_strided();
    if constexpr (std::is_same_v<Function<T>, Projection<T>>) {
      if (rows_ * 4 * kTaskElements <= length_) {  // Too few rows to share among threads.
        for (int64_t at = 0; at < rows_ * length_; at += length_) {
          Projection<T>::long_row(inputs_[0] + at, length_, out_ + at, &context_);
        }
        return;
      }
    }
    context_.parallel_for_ranges(
        rows_, divide_up(kTaskElements, length_), [&](int64_t begin, int64_t end) {
          Inputs at = inputs_;
          for (const T*& input : at) input += begin * length_;
          Function<T>::rows(at, end - begin, length_, length_, out_ + begin * length_);
        });
  }

 private:
  static constexpr size_t kInputs = Function<T>::kInputs;
  using Number = Compute<T>;
  using V = VectorOf<T>;
  static constexpr int kLanes = VectorOf<T>::kLanes;
  using Inputs = std::array<const T*, kInputs>;

  // Where each of up to kLanes consecutive rows starts; a short group repeats its last row.
  struct Group {
    int64_t starts[kLanes];
    int size;

    bool is_adjacent() const {
      return starts[kLanes - 1] - starts[0] == kLanes - 1 && size == kLanes;
    }
  };

  Group group(int64_t index) const {
    const int64_t first = index * kLanes;
    Group group = {{}, static_cast<int>(std::min<int64_t>(kLanes, rows_ - first))};
    if (inner_ == 1) {
      for (int lane = 0; lane < kLanes; ++lane)
        group.starts[lane] = (first + std::min(lane, group.size - 1)) * length_;
      return group;
    }
    int64_t column = first % inner_, start = (first - column) * length_ + column;
    for (int lane = 0; lane < kLanes; ++lane) {
      group.starts[lane] = start;
      if (lane + 1 >= group.size) continue;
      ++start;
      if (++column == inner_) column = 0, start += (length_ - 1) * inner_;
    }
    return group;
  }

  // Up to a square past the tile's end is written.
  void read_tile(const T* from, const Group& rows, Number* tile) const {
    const int64_t length = length_, inner = inner_;
    for (int64_t j = 0; j < length; j += inner == 1 ? kLanes : 1) {
      if (inner == 1) {
        const int64_t count = std::min<int64_t>(kLanes, length - j);
        rows_to_tile<V>([&](int lane)
                            HWY_ATTR { return load_first<V>(from + rows.starts[lane] + j, count); },
                        tile + j * kLanes);
      } else if (rows.is_adjacent()) {
        store(load<V>(from + rows.starts[0] + j * inner), tile + j * kLanes);
      } else {
        T picked[kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          picked[lane] = from[rows.starts[lane] + j * inner];
        store(load<V>(picked), tile + j * kLanes);
      }
    }
  }

  void write_tile(const Number* tile, const Group& rows) const {
    const int64_t length = length_, inner = inner_;
    T* to = out_;
    for (int64_t j = 0; j < length; j += inner == 1 ? kLanes : 1) {
      if (inner == 1) {
        alignas(kCacheLine) Number square[kLanes * kLanes];
        rows_to_tile<V>([&](int i) HWY_ATTR { return load<V>(tile + (j + i) * kLanes); }, square);
        for (int lane = 0; lane < rows.size; ++lane) {
          store_first(load<V>(square + lane * kLanes), to + rows.starts[lane] + j,
                      std::min<int64_t>(kLanes, length - j));
        }
      } else if (rows.is_adjacent()) {
        store(load<V>(tile + j * kLanes), to + rows.starts[0] + j * inner);
      } else {
        T values[kLanes];
        store(load<V>(tile + j * kLanes), values);
        for (int lane = 0; lane < rows.size; ++lane)
          to[rows.starts[lane] + j * inner] = values[lane];
      }
    }
  }

  void run_tiles() const {
    const int64_t grain = divide_up(kTaskElements, length_ * kLanes);
    context_.parallel_for_ranges(divide_up(rows_, kLanes), grain, [&](int64_t begin, int64_t end) {
      alignas(kCacheLine) Number tiles[kInputs][kTileRow * kLanes];
      std::array<const Number*, kInputs> inputs;
      for (int64_t index = begin; index < end; ++index) {
        const Group rows = group(index);
        for (size_t i = 0; i < kInputs; ++i)
          read_tile(inputs_[i], rows, tiles[i]), inputs[i] = tiles[i];
        Function<Number>::tile(inputs, length_ * kLanes, tiles[0]);
        write_tile(tiles[0], rows);
      }
    });
  }

  static void transpose_square(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
    V square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = load<V>(from + i * from_pitch);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(square[i], to + i * to_pitch);
  }

  // Long rows are copied out a group at a time, which uses all of each cache line.
  void run_strided() const {
    const int64_t groups = divide_up(rows_, kLanes), tasks = std::min(groups, kMaxStridedTasks);
    const int64_t length = length_, inner = inner_, pitch = length + kCacheLine / sizeof(T);
    const int64_t copy_size = std::min<int64_t>(rows_, kLanes) * pitch;
    T* scratch = context_.scratch<T>(tasks * kInputs * copy_size);
    context_.parallel_for(tasks, [&](int64_t task) {
      T* copies = scratch + task * kInputs * copy_size;
      for (int64_t index = groups * task / tasks; index < groups * (task + 1) / tasks; ++index) {
        const Group rows = group(index);
        const int64_t in_squares = rows.is_adjacent() ? length / kLanes * kLanes : 0;
        const auto for_each_other = [&](auto move) {
          for (int64_t j = in_squares; j < length; ++j) {
            for (int r = 0; r < rows.size; ++r) move(rows.starts[r] + j * inner, r * pitch + j);
          }
        };
        Inputs at;
        for (size_t i = 0; i < kInputs; ++i) {
          T* copy = copies + i * copy_size;
          const T* from = inputs_[i];
          for (int64_t j = 0; j < in_squares; j += kLanes) {
            transpose_square(from + rows.starts[0] + j * inner, inner, copy + j, pitch);
          }
          for_each_other([=](int64_t there, int64_t here) { copy[here] = from[there]; });
          at[i] = copy;
        }
        Function<T>::rows(at, rows.size, length, pitch, copies);
        for (int64_t j = 0; j < in_squares; j += kLanes) {
          transpose_square(copies + j, pitch, out_ + rows.starts[0] + j * inner, inner);
        }
        for_each_other(
            [copies, to = out_](int64_t there, int64_t here) { to[there] = copies[here]; });
      }
    });
  }

  Context& context_;
  int64_t rows_, length_, inner_;
  Inputs inputs_;
  T* out_;
};

template <template <class> class Function>
void run(Context& context) {
  const SparsemaxPlan plan = plan_sparsemax(context);
  void* out = context.output(0, context.input(0).shape);
  if (plan.length == 0) return;
  FloatTypes::visit(context.input(0).type, [&]<class T>(T) {
    Rows<T, Function>(context, plan, static_cast<T*>(out)).run();
  });
}

}  // namespace

void sparsemax(Context& context) { run<Projection>(context); }
void sparsemax_gradient(Context& context) { run<ProjectionGradient>(context); }

ORT_EXT_END_ISA
