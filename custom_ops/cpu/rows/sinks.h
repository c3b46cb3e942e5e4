// One task's part of a row program's outputs: rows as they are, or reduced by segment.
#pragma once

#include <cstring>

#include "cpu/rows/job.h"
#include "cpu/rows/runs.h"

ORT_EXT_BEGIN_ISA

template <class N>
class Sinks {
  using V = VectorOf<N>;

 public:
  Sinks(const Job<N>& job, const Task& task, N* room, N* carried)
      : job_(job), task_(task), room_(room), carried_(carried), unwritten_(task.first_segment) {
    runs_.count = 0, runs_.last_goes_on = false;
  }

  // Finds the runs among `rows` places from `first`.
  void begin_tile(int64_t first, int rows) {
    if (job_.program.group < 0) return;
    const IndexArray ids = job_.plan.grouping.segments.ids;
    if (const Key* keys = job_.keys) {
      find_runs(first, rows, [=](int64_t place) { return keys[place].group(); });
    } else if (ids.type == DType::kInt64) {
      find_runs(first, rows,
                [=](int64_t place) { return static_cast<const int64_t*>(ids.data)[place]; });
    } else {
      find_runs(first, rows,
                [=](int64_t place) { return static_cast<const int32_t*>(ids.data)[place]; });
    }
    for (int run = 0; run < runs_.count; ++run) {
      if (runs_.segment[run] > unwritten_) clear_up_to(runs_.segment[run]);
      unwritten_ = runs_.segment[run] + 1;
    }
  }

  const Runs& runs() const { return runs_; }

  void end_task(N* left) {
    clear_up_to(task_.end_segment);
    if (task_.is_piece) std::copy_n(carried_, job_.schedule.carried_size, left);
  }

  void write(Rows<N> x, const void* const* to, int rows) const {
    if (x.at[0] == to[0]) return;  // It was computed there.
    if (x.is_packed && !job_.keys) return store_elements(x.at[0], rows * x.width, to[0]);
    for (int r = 0; r < rows; ++r) store_elements(x.at[r], x.width, to[r]);
  }

  void softmax(const Instruction& instruction, Rows<N> scores, N* out, Prefetches& ahead) const {
    RunSteps<N>::softmax(scores, runs_, {carried_ + instruction.carried, scores.width},
                         room_of(instruction.spare), out, ahead);
  }

  void reduce(const Instruction& instruction, std::span<const Rows<N>> operands,
              Prefetches& ahead) const {
    const Carried carried = carried_for(instruction, carried_);
    if (carried.heads > 0 && runs_.resumes()) carried.rescale();
    const Rows<N>* weights = operands.size() > 1 ? &operands[1] : nullptr;

    // How often each segment takes the bias of a dense layer that follows its sum.
    N shares[kMaxTileRows];
    for (int run = 0; instruction.bias >= 0 && run < runs_.count; ++run) {
      double total = 0;
      for (int r = runs_.start[run]; weights && r < runs_.start[run + 1]; ++r)
        total += *weights->at[r];
      if (!weights) total = runs_.start[run + 1] - runs_.start[run];
      shares[run] = static_cast<N>(total + (run == 0 && runs_.resumes() ? *carried.share : 0));
    }
    *carried.share = instruction.bias >= 0 ? shares[runs_.count - 1] : 0;
    fold_and_finish(instruction, {operands[0], weights, carried.totals, {}, {}}, shares, ahead);
  }

  // `left` holds what each of the pieces carried at its end.
  void join(std::span<const Task> pieces, N* left) {
    const int64_t size = job_.schedule.carried_size;
    std::copy_n(left, size, carried_);
    runs_.count = 1, runs_.start[0] = runs_.start[1] = 0, runs_.segment[0] = task_.first_segment;
    runs_.rows_before = pieces.back().end - pieces.front().begin;
    for (const Instruction& instruction : job_.schedule.instructions) {
      if (instruction.kind != Instruction::Kind::kReduce) continue;
      const Carried all = carried_for(instruction, carried_);
      for (size_t i = 1; i < pieces.size(); ++i) {
        all.absorb(reduction_of(instruction), carried_for(instruction, left + i * size));
      }
      // With only scores of -inf, this is NaN.
      for (int64_t head = 0; head < all.heads; ++head) {
        all.softmax.factors[head] = all.softmax.sums[head] / all.softmax.sums[head];
      }
      if (all.heads > 0) all.rescale();
      Prefetches none;
      const Fold<N> nothing_more = {{nullptr, all.width, false}, nullptr, all.totals, {}, {}};
      fold_and_finish(instruction, nothing_more, all.share, none);
    }
  }

 private:
  template <class T>
  static void combine_into(Reduction reduction, N* totals, const T* more, int64_t width) {
    visit_reducer(reduction, [&]<class Reducer>(Reducer) HWY_ATTR {
      for_each_vector<V>(width, [&](auto at) HWY_ATTR {
        at.store(Reducer::combine(at.load(totals), at.load(more)), totals);
      });
    });
  }

  // What one reduction keeps of a segment that goes on. Scheduler::add_reduction lays it out.
  struct Carried {
    int64_t width, heads;
    N *totals, *share;
    SoftmaxState<N> softmax;

    void rescale() const { RunSteps<N>::scale(totals, width, softmax.factors, heads); }

    void absorb(Reduction reduction, const Carried& other) const {
      if (heads > 0) RunSteps<N>::join(softmax, other.softmax, heads), rescale(), other.rescale();
      combine_into(reduction, totals, other.totals, width);
      *share += *other.share;
    }
  };

  const Statement& output_of(const Instruction& instruction) const {
    return job_.program.statements[instruction.statement];
  }
  Reduction reduction_of(const Instruction& instruction) const {
    return output_of(instruction).step->reduction;
  }
  N* room_of(int value) const { return room_ + job_.schedule.values[value].room * job_.tile_rows; }

  Carried carried_for(const Instruction& instruction, N* all) const {
    const Statement& output = output_of(instruction);
    const bool is_softmax = output.kind() == StepKind::kSoftmaxSum;
    const int64_t heads = is_softmax ? job_.program.operand(output, 0).width : 0;
    const int64_t width = job_.schedule.values[instruction.result].width;
    N* totals = all + instruction.carried;
    return {width, heads, totals, totals + width, {totals + width + 1, heads}};
  }

  template <class SegmentAt>
  HWY_INLINE void find_runs(int64_t first, int rows, SegmentAt segment_at) {
    runs_.rows_before = runs_.last_goes_on ? runs_.length(runs_.count - 1) : 0;
    int count = 0;
    int64_t previous = -1;
    for (int r = 0; r < rows; ++r) {
      const int64_t segment = segment_at(first + r);
      runs_.start[count] = r, runs_.segment[count] = segment;
      count += segment != std::exchange(previous, segment);
      runs_.of_row[r] = count - 1;
    }
    runs_.count = count, runs_.start[count] = rows;
    runs_.last_goes_on =
        first + rows < task_.end ? segment_at(first + rows) == previous : task_.is_piece;
  }

  int64_t offset_of(const Statement& output, int64_t segment) const {
    return segment * output.width * size_of(job_.context.input(0).type);
  }
  void* output_row(const Statement& output, int64_t segment) const {
    return offset_by(job_.outputs[output.port], offset_of(output, segment));
  }
  const void* base_row(const Statement& output, int64_t segment) const {
    return offset_by(job_.input(output.base()).data, offset_of(output, segment));
  }

  // An empty segment is its row of the base, or 0.
  void clear_up_to(int64_t segment) const {
    for (const int index : job_.program.outputs) {
      const Statement& output = job_.program.statements[index];
      if (output.kind() == StepKind::kWrite || segment <= unwritten_) continue;
      const int64_t bytes = offset_of(output, segment - unwritten_);
      void* first = output_row(output, unwritten_);
      output.base() < 0 ? std::memset(first, 0, bytes)
                        : std::memmove(first, base_row(output, unwritten_), bytes);
    }
  }

  // Rounds `count` elements to the output's type.
  void store_elements(const N* from, int64_t count, const void* to) const {
    FloatTypes::visit(job_.context.input(0).type, [&]<class T>(T) HWY_ATTR {
      if constexpr (std::is_same_v<Compute<T>, N>) {
        convert(from, count, static_cast<T*>(const_cast<void*>(to)));
      }
    });
  }

  void fold_and_finish(const Instruction& instruction, Fold<N> fold, const N* shares,
                       Prefetches& ahead) const {
    const Statement& output = output_of(instruction);
    const bool is_mean = reduction_of(instruction) == Reduction::kMean;
    const bool is_direct = instruction.parts.empty() && output.base() < 0 && !job_.is_widened();
    const int ended = runs_.ended();
    N *totals[kMaxTileRows], divisors[kMaxTileRows];
    for (int run = 0; run < ended; ++run) {
      totals[run] =
          is_direct ? static_cast<N*>(job_.outputs[output.port]) + runs_.segment[run] * output.width
                    : room_of(instruction.result) + run * fold.values.width;
      if (is_mean) divisors[run] = static_cast<N>(runs_.length(run));
    }
    if (runs_.last_goes_on) totals[ended] = const_cast<N*>(fold.carried), divisors[ended] = 1;
    fold.totals = totals, fold.divisors = is_mean ? divisors : nullptr;
    if (instruction.by_run && fold.values.at) {
      RunSteps<N>::fold(Reduction::kSum, fold, runs_.with_a_row_each(), ahead);
    } else {
      RunSteps<N>::fold(reduction_of(instruction), fold, runs_, ahead);
    }
    if (is_direct || ended == 0) return;

    N* results = totals[0];
    if (!instruction.parts.empty()) {
      std::fill(totals + ended, totals + round_up(ended, kRowStep), totals[0]);
      const typename Layer<N>::Product product = {totals, fold.values.width,
                                                  job_.weights.matrix(instruction.parts[0])};
      Prefetches none;
      results = room_of(instruction.spare);
      run_layer<N>({{&product, 1}, {}, output.width, false}, ended, results, none);
    }
    for (int run = 0; run < ended; ++run, results += output.width) {
      if (instruction.bias >= 0) {
        const N* bias = job_.weights.constant(instruction.bias);
        const V share(is_mean ? 1 : shares[run]);
        for_each_vector<V>(output.width, [&](auto at) HWY_ATTR {
          at.store(mul_add(at.load(bias), share, at.load(results)), results);
        });
      }
      // The base comes last, or a large one would swallow small rows.
      if (output.base() >= 0) {
        FloatTypes::visit(job_.context.input(0).type, [&]<class T>(T) HWY_ATTR {
          if constexpr (std::is_same_v<Compute<T>, N>) {
            combine_into(reduction_of(instruction), results,
                         static_cast<const T*>(base_row(output, runs_.segment[run])), output.width);
          }
        });
      }
      store_elements(results, output.width, output_row(output, runs_.segment[run]));
    }
  }

  const Job<N>& job_;
  const Task& task_;
  N *room_, *carried_;
  int64_t unwritten_;
  Runs runs_;
};

ORT_EXT_END_ISA
