#include "ort/api.h"

#include <atomic>

namespace ort_ext::ort {
namespace {

std::atomic<const OrtApi*> current_api;

}  // namespace

void set_api(const OrtApi* api) { current_api = api; }

const OrtApi& api() { return *current_api; }

void check(OrtStatus* status) {
  if (status == nullptr) return;
  const Owned<OrtStatus> owned(status, api().ReleaseStatus);
  throw std::runtime_error(api().GetErrorMessage(status));
}

bool succeeds(OrtStatus* status) {
  if (status != nullptr) api().ReleaseStatus(status);
  return status == nullptr;
}

Shape shape_of(const OrtTensorTypeAndShapeInfo* info) {
  size_t rank = 0;
  check(api().GetDimensionsCount(info, &rank));
  Shape shape(rank);
  if (rank > 0) check(api().GetDimensions(info, shape.data(), rank));
  return shape;
}

}  // namespace ort_ext::ort
