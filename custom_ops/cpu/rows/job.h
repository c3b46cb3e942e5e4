// All that the tasks of one run of a row program share.
#pragma once

#include "cpu/rows/weights.h"
#include "cpu/sort.h"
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

  const Tensor& input(int statement) const { return context.input(program.statements[statement].port); }
  int64_t segment_at(int64_t place) const { return keys ? keys[place].group() : plan.grouping.segments.ids[place]; }
};

// Multiplies those tables by their matrices for which that is cheaper and as accurate.
template <class N>
std::vector<const N*> multiply_tables(Context& context, const Job<N>& job);

// The bytes that a task works in.
template <class N>
int64_t task_bytes(const Job<N>& job);

// Runs the rows at places [begin, end), and writes every segment from the first of those up to the
// first of the next task. False if an id is bad.
template <class N>
bool run_rows(const Job<N>& job, int64_t begin, int64_t end, std::byte* memory);

ORT_EXT_END_ISA
