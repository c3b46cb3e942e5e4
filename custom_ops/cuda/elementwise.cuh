// The one kernel behind every element-wise operator: out[i] = function(each source at i).
#pragma once

#include "cuda/indexing.cuh"
#include "cuda/packet.cuh"
#include "cuda/stream.h"
#include "ops/broadcast.h"

namespace ort_ext::cuda {

// An operand of the output's shape.
template <class T>
class Dense {
 public:
  using Element = T;

  explicit Dense(const Operand& operand) : data_(static_cast<const T*>(operand.data)) {}

  ORT_EXT_DEVICE T element(int64_t position) const { return data_[position]; }

  template <int N>
  ORT_EXT_DEVICE Packet<T, N> packet(int64_t position) const {
    return Packet<T, N>::load_anywhere(data_ + position);
  }

 private:
  const T* data_;
};

// An operand that may repeat along some axes.
template <class T>
class Broadcast {
 public:
  using Element = T;

  explicit Broadcast(const Operand& operand)
      : data_(static_cast<const T*>(operand.data)), axes_(operand.axes) {
    for (int axis = 0; axis < axes_; ++axis) {
      sizes_[axis] = Divisor(operand.sizes[axis]);
      strides_[axis] = operand.strides[axis];
    }
  }

  ORT_EXT_DEVICE T element(int64_t position) const { return *address(position); }

  // A packet within one run of the innermost axis, as most are, takes one address and one load.
  template <int N>
  ORT_EXT_DEVICE Packet<T, N> packet(int64_t position) const {
    if (axes_ > 1 && sizes_[0].remainder(position) + N > sizes_[0].value()) {
      return Packet<T, N>::of([&](int i) { return element(position + i); });
    }
    const T* first = address(position);
    return strides_[0] == 0 ? Packet<T, N>::repeat(*first) : Packet<T, N>::load_anywhere(first);
  }

 private:
  // Operand::offset(), without its divisions.
  ORT_EXT_DEVICE const T* address(int64_t position) const {
    int64_t offset = 0;
#pragma unroll 1
    for (int axis = 0; axis + 1 < axes_; ++axis) {
      offset += sizes_[axis].remainder(position) * strides_[axis];
      position = sizes_[axis].quotient(position);
    }
    return data_ + offset + position * strides_[axes_ - 1];
  }

  const T* data_;
  int axes_;
  Divisor sizes_[Operand::kMaxAxes];
  int64_t strides_[Operand::kMaxAxes] = {};
};

// The output as `head` elements before its first aligned packet, whole packets, and a tail.
struct Cut {
  int64_t size, head, packets;
};

// Two packets a thread keep 64 KB of loads in flight on a full multiprocessor.
inline constexpr int kPacketsPerThread = 2;

template <int N, class Source>
ORT_EXT_DEVICE auto load_batch(const Source& source, Cut cut, int64_t first) {
  Batch<typename Source::Element, N, kPacketsPerThread> batch = {};
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    const int64_t packet = first + i * kBlock;
    if (packet < cut.packets) batch.packets[i] = source.template packet<N>(cut.head + packet * N);
  }
  return batch;
}

// A thread writes only what it has read itself, so `out` may be one of the sources.
template <int N, class Out, class Function, class... Sources>
__global__ void __launch_bounds__(kBlock)
    map_kernel(Out* out, Cut cut, Function function, Sources... sources) {
  const int64_t first = int64_t{blockIdx.x} * (kBlock * kPacketsPerThread) + threadIdx.x;
  [&](const auto&... batches) {
#pragma unroll
    for (int i = 0; i < kPacketsPerThread; ++i) {
      const int64_t packet = first + i * kBlock;
      if (packet >= cut.packets) break;
      Packet<Out, N>::of([&](int j) {
        return narrow<Out>(function(batches.packets[i][j]...));
      }).store(out + cut.head + packet * N);
    }
  }(load_batch<N>(sources, cut, first)...);

  // The head and the tail are each less than a packet, so block 0 has threads for both.
  const int64_t loose = first < cut.head ? first : first + cut.packets * N;
  if (loose < cut.size) out[loose] = narrow<Out>(function(widen(sources.element(loose))...));
}

// `size` must be positive.
template <class Out, class Function, class... Sources>
void map_elements(Stream& stream, Out* out, int64_t size, Function function, Sources... sources) {
  constexpr int N = std::min({kPacketSize<Out>, kPacketSize<typename Sources::Element>...});
  const auto misplaced = static_cast<int64_t>(reinterpret_cast<uintptr_t>(out) / sizeof(Out) % N);
  const int64_t head = std::min((N - misplaced) % N, size);
  const Cut cut = {size, head, (size - head) / N};
  const Grid grid = {std::max<int64_t>(divide_up(cut.packets, kBlock * kPacketsPerThread), 1)};
  stream.launch(map_kernel<N, Out, Function, Sources...>, grid, out, cut, function, sources...);
}

}  // namespace ort_ext::cuda
