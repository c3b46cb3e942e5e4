// All that the tasks of one run of a row program share.
#pragma once

#include "cpu/rows/sources.h"
#include "cpu/rows/weights.h"
#include "cpu/segments/order.h"
#include "ops/row_program.h"

ORT_EXT_BEGIN_ISA

template <class N>
struct Job {
  const Context& context;
  const Program& program;
  const Schedule& schedule;
  const Weights<N>& weights;
  const RowPlan& plan;
  int tile_rows;

  std::vector<void*> outputs = {};
  // The rows in order of segment. Null if they are in that order already, or there is no group.
  const Key* keys = nullptr;
  // For each part of a dense layer, its table times its matrix; null where each row is multiplied.
  std::vector<const N*> table_products = {};

  // The instructions that this run needs, each with the first of the sources that it reads or
  // writes.
  struct Step {
    const Instruction* instruction;
    int source;
  };
  std::vector<Step> steps = {};
  std::vector<RowSource> sources = {};

  const Tensor& input(int statement) const {
    return context.input(program.statements[statement].port);
  }
  IdColumn ids(int statement) const { return {program.statements[statement], input(statement)}; }
  bool is_widened() const { return size_of(context.input(0).type) != sizeof(N); }
};

// Multiplies those tables by their matrices for which that is cheaper and as accurate.
template <class N>
std::vector<const N*> multiply_tables(Context& context, const Job<N>& job);

template <class N>
struct ProgramTasks {
  // How much memory a task works in.
  static int64_t bytes(const Job<N>& job);

  // A piece of a long segment leaves what it carries in `left`. False if an id is bad.
  static bool run(const Job<N>& job, const Task& task, std::byte* memory, N* left);

  // Writes the segment that `pieces` cover, from what each left.
  static void join(const Job<N>& job, std::span<const Task> pieces, std::byte* memory, N* left);
};

ORT_EXT_END_ISA
