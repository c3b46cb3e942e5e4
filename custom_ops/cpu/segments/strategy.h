// Which way a reduction or a softmax takes. The choice depends on the input alone.
#pragma once

#include <optional>

#include "cpu/vector.h"
#include "ops/segments.h"

ORT_EXT_BEGIN_ISA

enum class Strategy {
  kRuns,      // The ids are taken to be sorted, and checked on the way.
  kInOutput,  // Each thread owns a range of the output, and adds its messages in place.
  kTables,    // Each part of the messages has a table of its own, and the tables are merged.
  kSort,      // A radix sort, and then as for sorted ids.
};

// ORT_EXT_STRATEGY, as it was when the session was made.
struct ForcedStrategy : NodeState {
  std::optional<Strategy> strategy;
};

struct Abilities {
  bool runs = true, in_output = true;
};

// The forced strategy if it can do the job, and otherwise the quickest. It goes to the verbose log.
Strategy choose_strategy(Context& context, const SegmentPlan& plan, Abilities abilities = {});

// For kTables.
int64_t table_count(const SegmentPlan& plan);

ORT_EXT_END_ISA
