// Runs a job over groups of messages, with no floating-point atomics: the order of every addition
// follows from the shapes and ids alone.
//
// Wide rows: a warp takes 32 columns of one group, a packet to a lane.
// Narrow rows: a few lanes cover the row, several such splits share a group if the groups are long
// enough on average, and several groups share a warp.
// Long groups: that pass only lists them. Each is then cut into chunks for whole blocks, and one
// more block merges the chunks' partial results. The host never learns how many there are.
//
// A Job has a State for one column, and:
//   kResidentBlocks: how many blocks a multiprocessor has registers for
//   identity(), combine(a, b)
//   fold(span, column): the State of the messages at those positions
//   either finish(group, column, total), which one lane calls,
//   or, with kWritesMessages, write(span, column, total), which covers the group's positions.
#pragma once

#include "cuda/segments/grouping.cuh"
#include "cuda/team.cuh"

namespace ort_ext::cuda {

// A lane takes at most this many messages of a short group, and of each piece of a long one. That
// bounds both the time that one lane can hold up the rest and the chains of additions.
inline constexpr int kShortMessagesPerLane = 128, kPieceMessagesPerLane = 64;

// Enough blocks to fill a large device with one group.
inline constexpr int64_t kMaxChunksPerGroup = 2048;

struct LongGroup {
  int64_t group, first_chunk;
};

// The long groups, listed in any order. Only where partial results are kept depends on that.
struct LongGroupList {
  int64_t longest_short, piece;  // In messages.
  LongGroup* groups;
  IdSummary* summary;

  // Known once the first pass is over.
  ORT_EXT_DEVICE int64_t count() const {
    return static_cast<int64_t>(summary->long_segments >> 32);
  }
  ORT_EXT_DEVICE int64_t chunks() const { return static_cast<uint32_t>(summary->long_segments); }

  ORT_EXT_DEVICE int64_t chunks_for(int64_t messages) const {
    return at_most(divide_up(messages, piece), +kMaxChunksPerGroup);
  }

  // One atomic takes both the place and the chunks, so the list is sorted by first_chunk.
  ORT_EXT_DEVICE void add(int64_t group, int64_t messages) const {
    const auto taken = atomicAdd(&summary->long_segments, (1ull << 32) + chunks_for(messages));
    groups[taken >> 32] = {group, static_cast<uint32_t>(taken)};
  }

  // Every group has a chunk, so the search is only over as many places as there are further ones.
  ORT_EXT_DEVICE LongGroup owner_of(int64_t chunk) const {
    const int64_t earliest = at_least<int64_t>(chunk - (chunks() - count()), 0);
    const auto is_later = [&](int64_t i) { return groups[i].first_chunk > chunk; };
    return groups[first_where(earliest + 1, at_most(chunk + 1, count()), is_later) - 1];
  }

  // Calls visit(this lane's span) for each piece of a chunk. A group's chunks take them in turn.
  template <class Visit>
  ORT_EXT_DEVICE void for_each_piece(const Groups& all, const Team& team, LongGroup owner,
                                     int64_t chunk, Visit visit) const {
    const int64_t begin = all.start(owner.group), end = all.start(owner.group + 1);
#pragma unroll 1
    for (int64_t at = begin + (chunk - owner.first_chunk) * piece; at < end;
         at += kMaxChunksPerGroup * piece) {
      visit(team.share(at, at_most(at + piece, end)));
    }
  }
};

template <class Job>
struct Partials {
  typename Job::State* states;
  int64_t columns;

  ORT_EXT_DEVICE typename Job::State& at(int64_t chunk, int64_t column) const {
    return states[chunk * columns + column];
  }
};

template <class Job>
struct Combine {
  const Job& job;

  ORT_EXT_DEVICE auto operator()(const typename Job::State& a, const typename Job::State& b) const {
    return job.combine(a, b);
  }
};

template <class Job>
__global__ void __launch_bounds__(kBlock, Job::kResidentBlocks)
    run_short_groups(Job job, Groups groups, Tiling tiling, LongGroupList long_groups) {
  const Team team = tiling.team;
  const auto [group, column, exists] = tiling.place();
  const int64_t begin = exists ? groups.start(group) : 0,
                end = exists ? groups.start(group + 1) : 0;
  if (long_groups.summary->bad) return;  // Only now, so that its load overlaps theirs.
  const bool is_long = end - begin > long_groups.longest_short;
  if (is_long && column == 0 && team.split() == 0) long_groups.add(group, end - begin);

  const Span span = team.share(begin, is_long ? begin : end);
  const auto total = team.merge_in_warp(job.fold(span, column), Combine<Job>{job});
  if constexpr (Job::kWritesMessages) {
    job.write(span, column, total);
  } else if (exists && !is_long && team.split() == 0) {
    job.finish(group, column, total);
  }
}

// A chunk's running total takes registers beside its piece's.
template <class Job>
constexpr int kResidentChunks = std::max(Job::kResidentBlocks - 1, 2);

template <class Job>
__global__ void __launch_bounds__(kBlock, kResidentChunks<Job>)
    fold_chunks(Job job, Groups groups, Tiling tiling, LongGroupList long_groups,
                Partials<Job> partials) {
  tiling.for_each_place(long_groups.chunks(), [&](Tiling::Place at) {
    auto state = job.identity();
    if (at.exists) {
      long_groups.for_each_piece(
          groups, tiling.team, long_groups.owner_of(at.row), at.row,
          [&](Span span) { state = job.combine(state, job.fold(span, at.column)); });
    }
    state = tiling.team.merge(state, job.identity(), Combine<Job>{job});
    if (at.exists && tiling.team.split() == 0) partials.at(at.row, at.column) = state;
  });
}

// A job that writes messages gets its total back in place of the group's first partial result.
template <class Job>
__global__ void __launch_bounds__(kBlock, Job::kResidentBlocks)
    merge_chunks(Job job, Groups groups, Tiling tiling, LongGroupList long_groups,
                 Partials<Job> partials) {
  tiling.for_each_place(long_groups.count(), [&](Tiling::Place at) {
    const auto [row, column, exists] = at;
    const auto [group, first_chunk] = long_groups.groups[row];
    const int64_t chunks = long_groups.chunks_for(groups.start(group + 1) - groups.start(group));
    auto total = job.identity();
    Span span = tiling.team.share(first_chunk, exists ? first_chunk + chunks : 0);
#pragma unroll 1
    for (; span.has(0); span.skip(2)) {
      auto pair = partials.at(span[0], column);
      if (span.has(1)) pair = job.combine(pair, partials.at(span[1], column));
      total = job.combine(total, pair);
    }
    total = tiling.team.merge(total, job.identity(), Combine<Job>{job});
    if (!exists || tiling.team.split() != 0) return;
    if constexpr (Job::kWritesMessages) {
      partials.at(first_chunk, column) = total;
    } else {
      job.finish(group, column, total);
    }
  });
}

template <class Job>
__global__ void __launch_bounds__(kBlock, Job::kResidentBlocks)
    write_chunks(Job job, Groups groups, Tiling tiling, LongGroupList long_groups,
                 Partials<Job> partials) {
  tiling.for_each_place(long_groups.chunks(), [&](Tiling::Place at) {
    if (!at.exists) return;
    const LongGroup owner = long_groups.owner_of(at.row);
    const auto total = partials.at(owner.first_chunk, at.column);
    long_groups.for_each_piece(groups, tiling.team, owner, at.row,
                               [&](Span span) { job.write(span, at.column, total); });
  });
}

// There must be a group and a column.
template <class Job>
void run_job(Stream& stream, const Grouping& grouping, const Groups& groups, int64_t columns,
             const Job& job) {
  constexpr int kMessagesPerSplit = 8;
  const int column_bits = std::min(bits_for(columns), kWarpBits);
  const int useful_split_bits = bits_for(groups.end / groups.count / kMessagesPerSplit);
  const Team team(column_bits, std::min(useful_split_bits, kWarpBits - column_bits));
  const Team block(column_bits, kBlockBits - column_bits);

  LongGroupList long_groups = {};
  long_groups.longest_short = team.splits() * kShortMessagesPerLane;
  long_groups.piece = block.splits() * kPieceMessagesPerLane;
  const int64_t most_groups = groups.end / (long_groups.longest_short + 1);
  const int64_t most_chunks = most_groups + groups.end / long_groups.piece;
  long_groups.groups = stream.scratch<LongGroup>(most_groups);
  long_groups.summary = grouping.on_device();
  const Tiling each_group(team, groups.count, columns);
  stream.launch(run_short_groups<Job>, each_group.grid(), job, groups, each_group, long_groups);
  if (most_groups == 0) return;

  const Partials<Job> partials = {stream.scratch<typename Job::State>(most_chunks * columns),
                                  columns};
  const auto launch = [&](auto kernel, int64_t rows) {
    const Tiling tiling(block, rows, columns);
    stream.launch(kernel, {std::min(tiling.grid().blocks, kLoopingBlocks)}, job, groups, tiling,
                  long_groups, partials);
  };
  launch(fold_chunks<Job>, most_chunks);
  launch(merge_chunks<Job>, most_groups);
  if constexpr (Job::kWritesMessages) launch(write_chunks<Job>, most_chunks);
}

}  // namespace ort_ext::cuda
