// The numbers that choose among the CPU's segment strategies and size their tasks. None of them
// changes a result by more than rounding, and none depends on the machine or its threads.
#pragma once

#include <cstdint>

namespace ort_ext::cpu {

// About what one core can count on in the second-level cache, and in the last.
inline constexpr int64_t kNearCacheBytes = 256 << 10, kCacheBytes = 16 << 20;

// Rows that are visited at random share the cache with all else, and so get only half of it.
inline bool outgrows_cache_at_random(int64_t bytes) { return bytes > kCacheBytes / 2; }

// Less work than this is not worth waking a thread: elements that are reduced, or ids that are
// read.
inline constexpr int64_t kTaskElements = 32 << 10, kTaskIds = 16 << 10;
// Enough for a server with 64 cores.
inline constexpr int64_t kMaxRunTasks = 128, kMaxTables = 64, kMaxProgramTasks = 256;
// Each owner of a slice of the output reads every id.
inline constexpr int64_t kMaxOutputSlices = 16;

// How many messages make a task. Each has a cost of its own, and its elements go by in vectors.
inline int64_t fewest_task_messages(int64_t width) { return kTaskElements / (width / 2 + 4); }

// All tables together may take this much for each message, beyond the free bytes.
inline constexpr int64_t kTableBytesPerMessage = 32, kFreeTableBytes = 16 << 10;
// With fewer messages for each row of a table, merging the tables starts to show.
inline constexpr int64_t kMessagesPerTableRow = 8;
// Wider rows are better sorted than added up in the output.
inline constexpr int64_t kWidestRowInOutput = 256;
// From so many messages on, two passes through buckets beat the plain radix sort.
inline constexpr int64_t kFewestBucketedMessages = 16 << 10;

// Bytes that a loop keeps on their way from memory: of scattered rows, and of consecutive ones.
inline constexpr int64_t kScatteredBytesAhead = 8 << 10, kStreamBytesAhead = 6 << 10;

// A row program's task, in elements that pass through a step. So many products of a dense layer
// take as long as one such element.
inline constexpr int64_t kProgramTaskElements = 128 << 10, kProductsPerElement = 4;
// With fewer rows for each of a table's, or narrower ones, multiplying the table saves too little.
inline constexpr int64_t kFewestRowsPerTableRow = 2, kNarrowestMultipliedTable = 8;

}  // namespace ort_ext::cpu
