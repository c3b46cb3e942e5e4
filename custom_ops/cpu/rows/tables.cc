// A dense layer over looked-up rows is a lookup in the product of the table.
#include "cpu/rows/job.h"

ORT_EXT_BEGIN_ISA
namespace {

// The products of a difference's two sides may be this many times the product of the difference.
// Their rounding then costs it about 2e-6 in float32.
constexpr double kMostCancellation = 256;
constexpr int64_t kSamples = 64;

// Whether the largest rows of the table are not much larger than a typical difference between two.
template <class N>
bool differences_stand_out(const Job<N>& job, const DensePart& part, std::span<const N> weights) {
  using V = VectorOf<N>;
  const Tensor& table = job.input(part.table);
  const int64_t depth = std::ssize(weights), rows = table.size() / depth;
  std::vector<N> largest(depth), row(depth), other(depth);
  for (int64_t r = 0; r < rows; ++r) {
    read_elements(table, r * depth, depth, row.data());
    for_each_vector<V>(depth, [&](auto at) HWY_ATTR {
      at.store(Maximum::combine(at.load(largest.data()), magnitude(at.load(row.data()))),
               largest.data());
    });
  }
  const auto weighed = [&](auto size_of_column) {
    double total = 0;
    for (int64_t k = 0; k < depth; ++k)
      total += static_cast<double>(weights[k]) * size_of_column(k);
    return total;
  };
  const double size = weighed([&](int64_t k) { return largest[k]; });
  const Messages lookup = {
      .count = 0, .data = nullptr, .rows = rows, .width = depth, .indices = {}};
  int64_t large_enough = 0;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    for (const auto& [ids, to] : {std::pair(part.ids, &row), std::pair(part.minus_ids, &other)}) {
      // A prime, so that no small period in the edges lines up with the samples.
      const int64_t index = lookup.row_for(job.ids(ids)[sample * 1'000'003 % job.ids(ids).count]);
      if (index < 0) return false;
      read_elements(table, index * depth, depth, to->data());
    }
    large_enough += size <= kMostCancellation *
                                weighed([&](int64_t k) { return magnitude(row[k] - other[k]); });
  }
  return std::isfinite(size) && 4 * large_enough >= 3 * kSamples;
}

template <class N>
const N* multiply_table(Context& context, const Job<N>& job, size_t index) {
  const DensePart& part = job.schedule.parts[index];
  const Tensor& table = job.input(part.table);
  const int64_t depth = job.program.statements[part.table].width, rows = table.size() / depth;
  const int64_t width = job.program.statements[part.matrices[0].statement].width;
  if (rows == 0 || rows > job.plan.rows / kFewestRowsPerTableRow ||
      depth < kNarrowestMultipliedTable)
    return nullptr;
  if (part.minus_ids >= 0 && !differences_stand_out(job, part, job.weights.largest(index)))
    return nullptr;

  const N* elements = table.as<N>();
  if (size_of(table.type) != sizeof(N)) {
    N* widened = context.scratch<N>(table.size());
    read_elements(table, 0, table.size(), widened);
    elements = widened;
  }
  constexpr int kRows = kMaxTileRows / 2;
  N* products = context.scratch<N>(round_up(rows, kRows) * width);
  const int64_t grain =
      divide_up(kProgramTaskElements * kProductsPerElement, kRows * depth * width);
  context.parallel_for_ranges(divide_up(rows, kRows), grain, [&](int64_t first, int64_t end) {
    const N* inputs[kRows];
    Prefetches none;
    const typename Layer<N>::Product product = {inputs, depth, job.weights.matrix(index)};
    for (int64_t begin = first * kRows; begin < end * kRows; begin += kRows) {
      for (int r = 0; r < kRows; ++r) inputs[r] = elements + std::min(begin + r, rows - 1) * depth;
      run_layer<N>({{&product, 1}, {}, width, false},
                   static_cast<int>(std::min<int64_t>(kRows, rows - begin)),
                   products + begin * width, none);
    }
  });
  return products;
}

}  // namespace

template <class N>
std::vector<const N*> multiply_tables(Context& context, const Job<N>& job) {
  std::vector<const N*> products(job.schedule.parts.size());
  for (size_t i = 0; i < products.size(); ++i) {
    if (job.schedule.parts[i].table >= 0) products[i] = multiply_table(context, job, i);
  }
  return products;
}

template std::vector<const float*> multiply_tables(Context&, const Job<float>&);
template std::vector<const double*> multiply_tables(Context&, const Job<double>&);

ORT_EXT_END_ISA
