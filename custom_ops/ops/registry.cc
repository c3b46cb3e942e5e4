#include "ops/registry.h"

#include "ops/activations.h"
#include "ops/bias_add.h"
#include "ops/dense_update.h"
#include "ops/group_by_window.h"
#include "ops/in_top_k.h"
#include "ops/neighbours.h"
#include "ops/pairwise_dot.h"
#include "ops/quantized_add.h"
#include "ops/repeat_indices.h"
#include "ops/row_program.h"
#include "ops/scatter_along.h"
#include "ops/search_sorted.h"
#include "ops/segments.h"
#include "ops/sparsemax.h"

namespace ort_ext {

const std::vector<Schema>& schemas() {
  static const std::vector<Schema> all = [] {
    std::vector<Schema> all;
    for (auto family :
         {segment_schemas, neighbour_schemas, activation_schemas, sparsemax_schemas}) {
      for (Schema& schema : family()) all.push_back(std::move(schema));
    }
    all.insert(all.end(),
               {scatter_along_schema(), repeat_indices_schema(), search_sorted_schema(),
                row_program_schema(), bias_add_schema(), pairwise_dot_schema(), in_top_k_schema(),
                quantized_add_schema(), dense_update_schema(), group_by_window_schema()});
    return all;
  }();
  return all;
}

}  // namespace ort_ext
