// The formulas' primitives on the device, and conversions between stored and computed types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "math/primitives.h"

#define ORT_EXT_DEVICE __device__ __forceinline__

namespace ort_ext::cuda {

ORT_EXT_USE_SCALAR_PRIMITIVES;

// Out of line, so that a rare case takes no room in an unrolled loop.
template <class Function>
__host__ __device__ __attribute__((noinline)) float map_lanes(float x, Function function) {
  return function(x);
}
template <class Function>
__host__ __device__ __attribute__((noinline)) double map_lanes(double x, Function function) {
  return function(x);
}

#include "math/functions.inl"
#include "math/reducers.inl"

// e^(score - top), but 0 where both are masked.
template <class Real>
ORT_EXT_DEVICE Real softmax_power(Real score, Real top) {
  return exponential(score - select(top == -kInfinity<Real>, Real(0), top)).value();
}

template <class T>
ORT_EXT_DEVICE Compute<T> widen(T stored) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__half_raw{stored.bits});
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return scalar::same_bits<float>(uint32_t{stored.bits} << 16);
  } else {
    return stored;
  }
}

template <class T>
ORT_EXT_DEVICE T narrow(Compute<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {__half_raw(__float2half_rn(value)).x};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__nv_bfloat16_raw(__float2bfloat16_rn(value)).x};
  } else {
    return value;
  }
}

}  // namespace ort_ext::cuda
