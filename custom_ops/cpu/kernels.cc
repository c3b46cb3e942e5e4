#include "cpu/kernels.h"

namespace ort_ext::cpu::ORT_EXT_ISA {

const std::vector<Kernel>& kernels() {
  static const std::vector<Kernel> all = [] {
    std::vector<Kernel> all = activation_kernels();
    all.insert(all.end(), {
                              {"Sparsemax", sparsemax},
                              {"SparsemaxGrad", sparsemax_gradient},
                              {"SegmentReduce", segment_reduce, read_forced_strategy},
                              {"ScatterReduce", scatter_reduce, read_forced_strategy},
                              {"EmbeddingBag", embedding_bag, read_forced_strategy},
                              {"PaddedBag", padded_bag, read_forced_strategy},
                              {"QuantizedBag", quantized_bag, read_forced_strategy},
                              {"RepeatIndices", repeat_indices},
                              {"ScatterAlong", scatter_along, prepare_scatter_along},
                              {"SearchSorted", search_sorted},
                              {"Neighbours", neighbours},
                              {"FarthestPoints", farthest_points},
                              {"SegmentSoftmax", segment_softmax, read_forced_strategy},
                              {"SortSegments", sort_segments, prepare_sort_segments},
                              {"RowProgram", row_program, prepare_row_program},
                              {"BiasAdd", bias_add},
                              {"PairwiseDot", pairwise_dot},
                              {"InTopK", in_top_k},
                              {"QuantizedAdd", quantized_add},
                              {"DenseUpdate", dense_update},
                              {"GroupByWindow", group_by_window},
                          });
    return all;
  }();
  return all;
}

}  // namespace ort_ext::cpu::ORT_EXT_ISA
