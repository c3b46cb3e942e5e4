// Copies past the cache, which saves reading each line that is about to be overwritten.
#pragma once

#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA

// Only whole lines can go that way. So the end of a copy is held back, in case the next continues
// it.
class LineStream {
 public:
  void copy(const void* source, int64_t size, void* target) {
    const auto* from = static_cast<const uint8_t*>(source);
    auto* to = static_cast<uint8_t*>(target);
    if (to != next_) release();
    next_ = to + size;

    const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % kCacheLine, size);
    if (held_ == 0) {
      convert(from, head, to);
    } else {
      convert(from, head, line_ + held_);
      if ((held_ += head) < kCacheLine) return;
      stream(line_, kCacheLine, to + head - kCacheLine);
    }
    held_ = (size - head) % kCacheLine;
    stream(from + head, size - head - held_, to + head);
    convert(from + size - held_, held_, line_);
  }

  // Each task that has copied ends with this.
  void flush() {
    release();
    hwy::FlushStream();
  }

 private:
  static void stream(const uint8_t* from, int64_t size, uint8_t* to) {
    using V = VectorOf<uint8_t>;
    for (int64_t at = 0; at < size; at += V::kLanes) {
      hn::Stream(load<V>(from + at).raw, V::Tag(), to + at);
    }
  }

  void release() {
    if (held_ > 0) convert(line_, held_, next_ - held_);
    held_ = 0;
  }

  alignas(kCacheLine) uint8_t line_[kCacheLine];
  int64_t held_ = 0;
  uint8_t* next_ = nullptr;
};

ORT_EXT_END_ISA
