// Reads the rows of a quantized table.
#pragma once

#include "cuda/packet.cuh"
#include "ops/segments.h"

namespace ort_ext::cuda {

// N columns of a row from `first` on, which lie in block `block`.
template <int N>
ORT_EXT_DEVICE Packet<float, N> decode(const Messages& messages, int64_t row, int64_t first,
                                       int64_t block) {
  const Codes& codes = messages.codes;
  const uint8_t* bytes = static_cast<const uint8_t*>(messages.data) + row * codes.row_bytes;
  if (codes.code == Code::kFloat16) {
    return Packet<float, N>::of(
        [&](int j) { return widen(reinterpret_cast<const Float16*>(bytes)[first + j]); });
  }
  CodeScale own = codes.scale_at(row, block);
  const auto read_ending = [&]<class T>(T) {
    T pair[2];
    codes.read_ending(bytes, pair);
    own.factor = widen(pair[0]), own.offset = widen(pair[1]);
  };
  if (codes.is_fused) codes.code == Code::kNibble ? read_ending(Float16{}) : read_ending(float{});
  return Packet<float, N>::of([&](int j) {
    return mul_add(static_cast<float>(codes.integer_at(bytes, first + j)), own.factor, own.offset) *
           own.scale;
  });
}

}  // namespace ort_ext::cuda
