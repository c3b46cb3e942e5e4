#include "ops/scatter_along.h"

#include <atomic>
#include <cstring>

#include "core/lazy.h"
#include "cpu/kernels.h"
#include "cpu/segments/reduce.h"
#include "cpu/segments/strategy.h"
#include "cpu/tuning.h"

ORT_EXT_BEGIN_ISA
namespace {

struct State final : ForcedStrategy {
  bool has_constant_base = false;
  Lazy<bool> is_base_zero;
};

// Whether each row of a full index is one number throughout, as an expanded vector's is. It stops
// soon where that is not so.
template <class Index>
bool take_one_from_each_row(Context& context, const AlongPlan& plan, int64_t* firsts) {
  std::atomic<bool> varies = false;
  const int64_t width = plan.inner;
  context.parallel_for_ranges(
      plan.outer * plan.updates, divide_up(4 * kTaskIds, width), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end && !varies.load(std::memory_order_relaxed); ++row) {
          const Index* own = static_cast<const Index*>(plan.index.data) + row * width;
          Index changes = 0;
          for (int64_t i = 0; i < width; ++i) changes |= own[i] ^ own[0];
          firsts[row] = own[0];
          if (changes) varies = true;
        }
      });
  return !varies;
}

// Each update's place in the base, both counted in rows of `width`. Null if one is bad.
const int64_t* flatten(Context& context, const AlongPlan& plan, int64_t width) {
  const int64_t columns = plan.inner / width, rows = plan.outer * plan.updates;
  int64_t* ids = context.scratch<int64_t>(rows * columns);
  std::atomic<bool> failed = false;
  context.parallel_for_ranges(
      rows, divide_up(kTaskIds, columns), [&, plan](int64_t row, int64_t end) {
        int64_t signs = 0;
        for (int64_t block = row / plan.updates; row < end; ++block) {
          const int64_t first = block * plan.updates, skipped = plan.is_full ? 0 : first;
          for (const int64_t stop = std::min(first + plan.updates, end); row < stop; ++row) {
            for (int64_t column = 0; column < columns; ++column) {
              const int64_t position = plan.position_at((row - skipped) * columns + column);
              ids[row * columns + column] =
                  (block * plan.positions + std::max<int64_t>(position, 0)) * columns + column;
              signs |= position;
            }
          }
        }
        if (signs < 0) failed = true;
      });
  return failed ? nullptr : ids;
}

// A slice is written just after its base, while that is still in the cache. The last update wins.
void replace(Context& context, const AlongPlan& plan, int64_t width) {
  const Tensor& base = context.input(0);
  const int64_t bytes = size_of(base.type), slice = plan.positions * plan.inner * bytes,
                columns = plan.inner / width;
  const State& state = context.state<State>();
  const auto is_all_zero = [&] {
    return std::ranges::all_of(std::span(base.as<char>(), plan.outer * slice), std::logical_not());
  };
  const bool is_zero = state.has_constant_base && state.is_base_zero.get(is_all_zero);
  auto* out = static_cast<char*>(context.output(0, base.shape));
  context.parallel_for_ranges(
      slice ? plan.outer : 0, divide_up(4 * kTaskElements, slice + 1),
      [&, plan](int64_t begin, int64_t end) {
        for (int64_t block = begin; block < end; ++block) {
          char* to = out + block * slice;
          is_zero ? std::memset(to, 0, slice)
                  : std::memmove(to, base.as<char>() + block * slice, slice);
          const char* from =
              context.input(2).as<char>() + block * plan.updates * plan.inner * bytes;
          const auto copy_all = [&](auto size) {
            for (int64_t row = 0, at = plan.is_full ? block * plan.updates * columns : 0;
                 row < plan.updates; ++row) {
              for (int64_t column = 0; column < columns; ++column, from += size) {
                std::memcpy(
                    to + (std::max<int64_t>(plan.position_at(at++), 0) * columns + column) * size,
                    from, size);
              }
            }
          };
          width* bytes == 4 ? copy_all(std::integral_constant<int64_t, 4>())
                            : copy_all(width * bytes);
        }
      });
}

}  // namespace

std::unique_ptr<NodeState> prepare_scatter_along(const NodeInfo& node) {
  auto state = std::make_unique<State>();
  state->strategy = static_cast<const ForcedStrategy&>(*read_forced_strategy(node)).strategy;
  state->has_constant_base = node.is_constant(0);
  return state;
}

void scatter_along(Context& context) {
  const AlongPlan given = plan_scatter_along(context);
  const int64_t indices = context.input(1).size();
  AlongPlan plan = given;
  int64_t width = plan.is_full ? 1 : plan.inner, count = indices;
  if (plan.is_full && plan.inner > 1 && indices > 0) {
    int64_t* firsts = context.scratch<int64_t>(indices / plan.inner);
    const auto take = plan.index.type == DType::kInt64 ? take_one_from_each_row<int64_t>
                                                       : take_one_from_each_row<int32_t>;
    if (take(context, plan, firsts))
      plan.index = {firsts, DType::kInt64}, width = plan.inner, count /= width;
  }
  if (plan.replaces || context.input(2).size() == 0) {
    for (int64_t at = 0; at < count; ++at) {
      if (plan.position_at(at) < 0) fail_on_bad_position(given, indices);
    }
    if (context.input(2).size() == 0) plan.updates = 0;
    return replace(context, plan, std::max<int64_t>(width, 1));
  }
  SegmentPlan segments = plan.as_segments(context, width, {});
  segments.segments.ids = {flatten(context, plan, width), DType::kInt64};
  if (!segments.segments.ids.data) fail_on_bad_position(given, indices);
  reduce_segments(context, segments);
}

ORT_EXT_END_ISA
