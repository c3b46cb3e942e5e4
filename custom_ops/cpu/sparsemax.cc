// Brings Sparsemax's rows, along any axis, into one of the two layouts of sparsemax_rows.h.
#include "ops/sparsemax.h"

#include <cstring>

#include "cpu/kernels.h"
#include "cpu/sparsemax_rows.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kTaskElements = 8 << 10;
constexpr int64_t kShortRow = 32;  // Up to here, reducing across lanes would be most of the work.
constexpr int64_t kTileRow = 256;  // The longest row that a tile on the stack holds.
constexpr int64_t kMaxStridedTasks = 32;

template <class T, template <class, bool> class Function>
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
    context_.parallel_for_ranges(rows_, divide_up(kTaskElements, length_),
                                 [&](int64_t begin, int64_t end) {
                                   for (int64_t row = begin; row < end; ++row) {
                                     Inputs at = inputs_;
                                     for (const T*& input : at) input += row * length_;
                                     Function<T, true>::apply(at, length_, out_ + row * length_);
                                   }
                                 });
  }

 private:
  static constexpr size_t kInputs = Function<T, true>::kInputs;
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
    int64_t column = first % inner_, start = (first - column) * length_ + column;
    for (int lane = 0; lane < kLanes; ++lane) {
      group.starts[lane] = start;
      if (lane + 1 >= group.size) continue;
      ++start;
      if (++column == inner_) column = 0, start += (length_ - 1) * inner_;
    }
    return group;
  }

  // Calls move(place in the tensor, place in a tile, bytes) so as to cover the group.
  template <class Move>
  HWY_INLINE void for_each_in_tile(const Group& group, Move move) const {
    const int64_t length = length_, inner = inner_;
    if (group.is_adjacent()) {
      for (int64_t j = 0; j < length; ++j)
        move(group.starts[0] + j * inner, j * kLanes, kLanes * sizeof(T));
      return;
    }
    for (int64_t j = 0; j < length; ++j) {
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        move(group.starts[lane] + j * inner, j * kLanes + lane, sizeof(T));
      }
    }
  }

  void run_tiles() const {
    const int64_t grain = divide_up(kTaskElements, length_ * kLanes);
    context_.parallel_for_ranges(
        divide_up(rows_, kLanes), grain, [&](int64_t begin, int64_t end) HWY_ATTR {
          alignas(kCacheLine) T tiles[kInputs][kTileRow * kLanes];
          for (int64_t index = begin; index < end; ++index) {
            const Group rows = group(index);
            Inputs at;
            for (size_t i = 0; i < kInputs; ++i) {
              for_each_in_tile(rows, [tile = tiles[i], from = inputs_[i]](
                                         int64_t there, int64_t here, size_t bytes) {
                std::memcpy(tile + here, from + there, bytes);
              });
              at[i] = tiles[i];
            }
            Function<T, false>::apply(at, length_ * kLanes, tiles[0]);
            for_each_in_tile(
                rows, [tile = tiles[0], to = out_](int64_t there, int64_t here, size_t bytes) {
                  std::memcpy(to + there, tile + here, bytes);
                });
          }
        });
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
        const auto for_each_element = [&](auto move) {
          for (int64_t j = 0; j < length; ++j) {
            for (int r = 0; r < rows.size; ++r) move(rows.starts[r] + j * inner, r * pitch + j);
          }
        };
        for (size_t i = 0; i < kInputs; ++i) {
          for_each_element([copy = copies + i * copy_size, from = inputs_[i]](
                               int64_t there, int64_t here) { copy[here] = from[there]; });
        }
        for (int r = 0; r < rows.size; ++r) {
          Inputs at;
          for (size_t i = 0; i < kInputs; ++i) at[i] = copies + i * copy_size + r * pitch;
          Function<T, true>::apply(at, length, copies + r * pitch);
        }
        for_each_element(
            [copies, to = out_](int64_t there, int64_t here) { to[there] = copies[here]; });
      }
    });
  }

  Context& context_;
  int64_t rows_, length_, inner_;
  Inputs inputs_;
  T* out_;
};

template <template <class, bool> class Function>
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
