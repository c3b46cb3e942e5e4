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
  static constexpr int kResidentBlocks = 4;

  explicit Dense(const Operand& operand) : data_(static_cast<const T*>(operand.data)) {}

  bool has_packets_from(int64_t position, int packet_size) const {
    return is_aligned(data_ + position, packet_size * sizeof(T));
  }

  ORT_EXT_DEVICE T element(int64_t position) const { return data_[position]; }

  template <int N>
  ORT_EXT_DEVICE Packet<T, N> packet(int64_t position) const {
    return Packet<T, N>::load(data_ + position);
  }

 private:
  const T* data_;
};

// An operand that may repeat along some axes.
template <class T>
class Broadcast {
 public:
  using Element = T;
  static constexpr int kResidentBlocks = 3;

  explicit Broadcast(const Operand& operand)
      : data_(static_cast<const T*>(operand.data)), axes_(operand.axes) {
    for (int axis = 0; axis < axes_; ++axis) {
      sizes_[axis] = Divisor(operand.sizes[axis]);
      strides_[axis] = operand.strides[axis];
    }
  }

  bool has_packets_from(int64_t, int) const { return true; }

  ORT_EXT_DEVICE T element(int64_t position) const { return *address(position); }

  // A packet within one run of the innermost axis, as most are, takes one address and one load.
  template <int N>
  ORT_EXT_DEVICE Packet<T, N> packet(int64_t position) const {
    if (axes_ > 1 && sizes_[0].remainder(position) + N > sizes_[0].value()) {
      return Packet<T, N>::of([&](int i) { return element(position + i); });
    }
    const T* first = address(position);
    if (strides_[0] == 0) return Packet<T, N>::repeat(*first);
    if (is_aligned(first, sizeof(Packet<T, N>))) return Packet<T, N>::load(first);
    return Packet<T, N>::of([=](int i) { return first[i]; });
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

// Two packets a thread keep 64 KB of loads in flight on a full multiprocessor.
inline constexpr int kPacketsPerThread = 2, kPacketsPerBlock = kBlock * kPacketsPerThread;

// The output as `head` elements before its first aligned packet, whole blocks of packets, and a
// tail. It is all tail if a source is misaligned in another way than the output. With no test for
// each packet, the compiler cannot put off one's load until the one before is done.
struct Cut {
  int64_t size, head, blocks;
};

template <int N, class Source>
ORT_EXT_DEVICE auto load_batch(const Source& source, int64_t first) {
  Batch<typename Source::Element, N, kPacketsPerThread> batch;
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    batch.packets[i] = source.template packet<N>(first + i * kBlock * N);
  }
  return batch;
}

// A thread writes only what it has read itself, so `out` may be one of the sources.
// Here and elsewhere, naming the fewest blocks keeps the assembler from spilling to fit more.
template <int N, class Out, class Function, class... Sources>
__global__ void __launch_bounds__(kBlock, std::min({Sources::kResidentBlocks...}))
    map_kernel(Out* out, Cut cut, Function function, Sources... sources) {
  if (blockIdx.x < cut.blocks) {
    const int64_t first = cut.head + (int64_t{blockIdx.x} * kPacketsPerBlock + threadIdx.x) * N;
    [&](const auto&... batches) {
#pragma unroll
      for (int i = 0; i < kPacketsPerThread; ++i) {
        Packet<Out, N>::of([&](int j) {
          return narrow<Out>(function(batches.packets[i][j]...));
        }).store(out + first + i * kBlock * N);
      }
    }(load_batch<N>(sources, first)...);
  }

  // The head and the tail take a thread an element.
  const int64_t loose =
      thread_index() + (thread_index() < cut.head ? 0 : cut.blocks * kPacketsPerBlock * N);
  if (loose < cut.size) out[loose] = narrow<Out>(function(widen(sources.element(loose))...));
}

template <class Out, class Function, class... Sources>
void map_elements(Stream& stream, Out* out, int64_t size, Function function, Sources... sources) {
  constexpr int N = std::min({kPacketSize<Out>, kPacketSize<typename Sources::Element>...});
  const auto misplaced = static_cast<int64_t>(reinterpret_cast<uintptr_t>(out) / sizeof(Out) % N);
  const int64_t head = std::min((N - misplaced) % N, size);
  const bool in_step = (sources.has_packets_from(head, N) && ...);
  const Cut cut = {size, head, in_step ? (size - head) / (kPacketsPerBlock * N) : 0};
  const Grid grid = {
      std::max(cut.blocks, divide_up(size - cut.blocks * kPacketsPerBlock * N, kBlock))};
  stream.launch(map_kernel<N, Out, Function, Sources...>, grid, out, cut, function, sources...);
}

}  // namespace ort_ext::cuda
