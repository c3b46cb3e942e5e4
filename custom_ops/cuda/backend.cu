#include "cuda/backend.h"

#include "core/json.h"
#include "cuda/kernels.h"

namespace ort_ext::cuda {
namespace {

std::vector<Kernel> all_kernels() {
  std::vector<Kernel> kernels = {
      {"BiasAdd", on_stream<bias_add>},
      {"DenseUpdate", on_stream<dense_update>},
      {"EmbeddingBag", on_stream<embedding_bag>},
      {"FarthestPoints", on_stream<farthest_points>},
      {"GroupByWindow", on_stream<group_by_window>},
      {"InTopK", on_stream<in_top_k>},
      {"Neighbours", on_stream<neighbours>},
      {"PaddedBag", on_stream<padded_bag>},
      {"PairwiseDot", on_stream<pairwise_dot>},
      {"QuantizedAdd", on_stream<quantized_add>},
      {"QuantizedBag", on_stream<quantized_bag>},
      {"RepeatIndices", on_stream<repeat_indices>},
      {"RowProgram", on_stream<row_program>, prepare_row_program},
      {"ScatterAlong", on_stream<scatter_along>},
      {"ScatterReduce", on_stream<scatter_reduce>},
      {"SearchSorted", on_stream<search_sorted>},
      {"SegmentReduce", on_stream<segment_reduce>},
      {"SegmentSoftmax", on_stream<segment_softmax>},
      {"SortSegments", on_stream<sort_segments>},
      {"Sparsemax", on_stream<sparsemax>},
      {"SparsemaxGrad", on_stream<sparsemax_gradient>},
  };
  for (const Kernel& kernel : activation_kernels()) kernels.push_back(kernel);
  return kernels;
}

std::string describe_device(const cudaDeviceProp& device) {
  return concat(R"({"name": )", json::quote(device.name), R"(, "architecture": )",
                device.major * 10 + device.minor, "}");
}

__global__ void probe() {}

// Code for a card's own family serves from its version up. Beyond that it takes PTX, and only the
// driver can tell, at the price of a context on that card.
bool has_code_for(int device) {
  cudaDeviceProp card;
  if (cudaGetDeviceProperties(&card, device) != cudaSuccess || !card.memoryPoolsSupported)
    return false;
  for (const int built : {__CUDA_ARCH_LIST__}) {
    if (built / 100 == card.major && built / 10 % 10 <= card.minor) return true;
  }
  int current = 0;
  cudaFuncAttributes attributes;
  const bool has_code =
      cudaGetDevice(&current) == cudaSuccess && cudaSetDevice(device) == cudaSuccess &&
      cudaFuncGetAttributes(&attributes, reinterpret_cast<void*>(probe)) == cudaSuccess;
  cudaSetDevice(current);
  return has_code;
}

}  // namespace

const std::vector<Kernel>& kernels() {
  static const auto& kernels = *new std::vector(all_kernels());
  return kernels;
}

bool can_run() {
  static const bool answer = [] {
    int count = 0;
    bool all = cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
    for (int device = 0; all && device < count; ++device) all = has_code_for(device);
    cudaGetLastError();  // Or CUB would report it in a later run.
    return all;
  }();
  return answer;
}

std::string describe() {
  int driver = 0, count = 0;
  cudaError_t status = cudaDriverGetVersion(&driver);
  if (status == cudaSuccess) status = cudaGetDeviceCount(&count);
  std::vector<cudaDeviceProp> devices(count);
  for (int i = 0; i < count && status == cudaSuccess; ++i) {
    status = cudaGetDeviceProperties(&devices[i], i);
  }
  const auto architecture = [](int code) { return to_text(code / 10); };
  return concat(R"({"built": true, "architectures": )",
                json::list(std::vector{__CUDA_ARCH_LIST__}, architecture), R"(, "driver": )",
                driver, R"(, "devices": )", json::list(devices, describe_device),
                R"(, "fits_device": )", json::boolean(can_run()), R"(, "error": )",
                status == cudaSuccess ? "null" : json::quote(cudaGetErrorString(status)), "}");
}

}  // namespace ort_ext::cuda
