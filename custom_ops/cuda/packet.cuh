// Neighbouring elements that one thread moves in one access.
#pragma once

#include "cuda/numbers.cuh"

namespace ort_ext::cuda {

inline constexpr int kPacketBytes = 16;

template <class T>
inline constexpr int kPacketSize = kPacketBytes / sizeof(T);

ORT_EXT_INLINE bool is_aligned(const void* address, size_t bytes = kPacketBytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// Small elements stay packed in words until they are used: unpacking one would wait for its load,
// and hold back the next.
template <class T, int N>
class alignas(sizeof(T) * N) Packet {
 public:
  // Element i is element(i).
  template <class Element>
  ORT_EXT_DEVICE static Packet of(Element element) {
    Packet packet = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      packet.words_[i / kPerWord] |= Word{scalar::same_bits<Bits, T>(element(i))} << shift(i);
    }
    return packet;
  }

  ORT_EXT_DEVICE static Packet repeat(T value) {
    return of([=](int) { return value; });
  }

  // Both need an aligned address.
  ORT_EXT_DEVICE static Packet load(const T* from) {
    return *reinterpret_cast<const Packet*>(from);
  }
  ORT_EXT_DEVICE void store(T* to) const {
    if constexpr (sizeof(Packet) == sizeof(uint4)) {
      // An ordinary store, but one that the compiler cannot split.
      __stwb(reinterpret_cast<uint4*>(to), scalar::same_bits<uint4>(*this));
    } else {
      *reinterpret_cast<Packet*>(to) = *this;
    }
  }

  ORT_EXT_DEVICE Compute<T> operator[](int i) const {
    return widen(scalar::same_bits<T>(static_cast<Bits>(words_[i / kPerWord] >> shift(i))));
  }

 private:
  using Bits = std::conditional_t<
      sizeof(T) == 1, uint8_t,
      std::conditional_t<sizeof(T) == 2, uint16_t,
                         std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;
  using Word = std::conditional_t<(sizeof(T) < 4 && sizeof(T) * N >= 4), uint32_t, Bits>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);

  ORT_EXT_DEVICE static int shift(int i) { return i % kPerWord * 8 * static_cast<int>(sizeof(T)); }

  Word words_[N / kPerWord];
};

// Packets that a thread loads before it uses any, so that their latencies overlap.
template <class T, int N, int kCount>
struct Batch {
  Packet<T, N> packets[kCount];
};

// Calls function(std::integral_constant<int, N>), where N is a whole packet or else 1.
template <class T, class Function>
void visit_packet_size(bool whole_packets, Function function) {
  if (whole_packets) return function(std::integral_constant<int, kPacketSize<T>>{});
  function(std::integral_constant<int, 1>{});
}

}  // namespace ort_ext::cuda
