// A team to each row of a tensor seen as [outer, length, inner].
#pragma once

#include "cuda/packet.cuh"
#include "cuda/team.cuh"

namespace ort_ext::cuda {

// A short row gets a few lanes and a long one up to the largest block. Where inner > 1, a team
// takes neighbouring rows as its columns.
class Rows {
 public:
  // `packet_size` must divide the length, and be 1 unless inner is.
  Rows(int64_t outer, int64_t length, int64_t inner, int packet_size)
      : tiling_(team_for(length, inner, packet_size), outer, inner),
        length_(length),
        inner_(inner),
        packet_size_(packet_size) {}

  Grid grid() const { return tiling_.grid(); }
  ORT_EXT_DEVICE const Team& team() const { return tiling_.team; }
  ORT_EXT_DEVICE Tiling::Place place() const { return tiling_.place(); }

  // The offsets of this lane's packets; none if it has no row.
  ORT_EXT_DEVICE Span share() const {
    const Tiling::Place at = place();
    const int64_t start = at.row * length_ * inner_ + at.column, stride = packet_size_ * inner_;
    return {start + team().split() * stride, at.exists ? start + length_ * inner_ : 0,
            team().splits() * stride};
  }

 private:
  static Team team_for(int64_t length, int64_t inner, int packet_size) {
    constexpr int kElementsPerLane = 32, kLongRowColumnBits = 3;
    const int column_bits =
        std::min(bits_for(inner), length > kBlock ? kLongRowColumnBits : kWarpBits);
    // Lanes within a warp merge cheaply, so they are used from two packets each.
    const int cheap = std::min(bits_for(length / packet_size / 2), kWarpBits - column_bits);
    const int needed = bits_for(divide_up(length, kElementsPerLane));
    return {column_bits, std::min(std::max(cheap, needed), kLargestBlockBits - column_bits)};
  }

  Tiling tiling_;
  int64_t length_, inner_;
  int packet_size_;
};

// Calls visit(offset, each array's packet there) for the offsets of `span`, in order.
template <int N, class Visit, class... Ts>
ORT_EXT_DEVICE void for_each_packet(Span span, Visit visit, const Ts*... arrays) {
  constexpr int kCount = (N == 1 ? 8 : 4) / sizeof...(Ts);
#pragma unroll 1
  for (; span.has(0); span.skip(kCount)) {
    const auto load = [&]<class T>(const T* array) {
      Batch<T, N, kCount> batch = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (span.has(i)) batch.packets[i] = Packet<T, N>::load(array + span[i]);
      }
      return batch;
    };
    [&](const auto&... batches) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (span.has(i)) visit(span[i], batches.packets[i]...);
      }
    }(load(arrays)...);
  }
}

// Calls visit(each array's element) for the elements of those packets.
template <int N, class Visit, class... Ts>
ORT_EXT_DEVICE void for_each_element(Span span, Visit visit, const Ts*... arrays) {
  const auto visit_packets = [&](int64_t, const auto&... packets) {
#pragma unroll
    for (int i = 0; i < N; ++i) visit(packets[i]...);
  };
  for_each_packet<N>(span, visit_packets, arrays...);
}

// Writes function(each array's element) for the same. `out` may be one of the arrays.
template <int N, class T, class Function, class... Ts>
ORT_EXT_DEVICE void map_each_element(Span span, T* out, Function function, const Ts*... arrays) {
  const auto write = [&](int64_t offset, const auto&... packets) {
    Packet<T, N>::of([&](int i) { return narrow<T>(function(packets[i]...)); }).store(out + offset);
  };
  for_each_packet<N>(span, write, arrays...);
}

}  // namespace ort_ext::cuda
