#include "cpu/segments/strategy.h"

#include <cstdlib>

#include "cpu/kernels.h"
#include "cpu/segments/indices.h"
#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA
namespace {

using enum Strategy;

constexpr std::array<std::string_view, 4> kNames = {"runs", "in_output", "tables", "sort"};

bool can_do(Strategy strategy, const SegmentPlan& plan, Abilities abilities) {
  const Messages& messages = plan.messages;
  if (strategy == kRuns) return abilities.runs;
  if (strategy == kSort) return true;
  if (plan.finish.reduction == Reduction::kProd) return false;
  if (strategy == kTables) return messages.width <= kPanel && messages.count < INT32_MAX;
  return abilities.in_output && size_of(plan.type) >= 4 && !plan.finish.needs_count() &&
         messages.weights_per_message == 1;
}

// 0 where they would be too large.
int64_t affordable_tables(const SegmentPlan& plan) {
  const int64_t count = plan.messages.count, rows = plan.segments.count + 1;
  const int64_t bytes = table_bytes(RowLayout(plan), rows);
  // Beyond the cache, tables beat a sort only by reading the messages in sequence.
  if (plan.messages.indices && outgrows_cache_at_random(bytes)) return 0;
  const int64_t affordable = (count * kTableBytesPerMessage + kFreeTableBytes) / bytes;
  const int64_t worthwhile =
      std::clamp<int64_t>(count / fewest_task_messages(plan.messages.width), 1, kMaxTables);
  const int64_t most =
      std::min({worthwhile, affordable, count / ((rows + kSpareRows) * kMessagesPerTableRow)});
  // A power of two divides evenly among the usual numbers of threads.
  const int64_t tables = std::bit_floor<uint64_t>(std::max(std::min<int64_t>(worthwhile, 2), most));
  return tables <= affordable ? tables : 0;
}

bool suits_output(const SegmentPlan& plan, bool has_tables) {
  const Messages& messages = plan.messages;
  const int64_t row_bytes = messages.width * size_of(plan.type);
  const int64_t rows = plan.segments.count, count = messages.count;
  const bool is_cached = rows * row_bytes <= kCacheBytes, is_thin = rows >= count;
  if (row_bytes > kWidestRowInOutput && !(is_cached && is_thin)) return false;
  // Where rows are busier, the gain is that the messages are read in sequence, as tables read them.
  const bool is_streamed = count * row_bytes >= kCacheBytes && is_cached;
  const bool gains = !has_tables && !messages.indices && (row_bytes <= kCacheLine || is_streamed);
  // A long segment would hold up one thread, and its sum would drift.
  return (is_thin || gains) && estimate_longest_segment(plan, kMaxChain) <= kMaxChain;
}

Strategy quickest(const SegmentPlan& plan, Abilities abilities) {
  if (abilities.runs && looks_sorted(plan)) return kRuns;
  const bool has_tables = can_do(kTables, plan, abilities) && affordable_tables(plan) > 0;
  if (can_do(kInOutput, plan, abilities) && suits_output(plan, has_tables)) return kInOutput;
  return has_tables ? kTables : kSort;
}

}  // namespace

std::unique_ptr<NodeState> read_forced_strategy(const NodeInfo&) {
  auto forced = std::make_unique<ForcedStrategy>();
  const char* name = std::getenv("ORT_EXT_STRATEGY");
  if (name == nullptr || *name == '\0') return forced;
  const auto found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    fail("ORT_EXT_STRATEGY is '", printable(name), "', but must be ",
         one_of(std::vector(kNames.begin(), kNames.end())));
  }
  forced->strategy = static_cast<Strategy>(found - kNames.begin());
  return forced;
}

Strategy choose_strategy(Context& context, const SegmentPlan& plan, Abilities abilities) {
  const std::optional<Strategy> forced = context.state<ForcedStrategy>().strategy;
  const Strategy chosen = plan.segments.offsets                        ? kRuns
                          : forced && can_do(*forced, plan, abilities) ? *forced
                                                                       : quickest(plan, abilities);
  context.log("strategy", kNames[static_cast<size_t>(chosen)]);
  return chosen;
}

int64_t table_count(const SegmentPlan& plan) {
  return std::max<int64_t>(affordable_tables(plan), 1);
}

ORT_EXT_END_ISA
