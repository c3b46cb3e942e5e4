// What a node works out from its constant inputs in its first run, once those have been checked.
#pragma once

#include <atomic>
#include <memory>

namespace ort_ext {

template <class T>
class Lazy {
 public:
  Lazy() = default;
  ~Lazy() { delete value_.load(); }

  // Runs that begin together may each call `make`, so that none waits for another's threads.
  template <class Make>
  const T& get(Make make) const {
    T* known = value_;
    if (known != nullptr) return *known;
    std::unique_ptr<T> made(new T(make()));
    return value_.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
  }

 private:
  mutable std::atomic<T*> value_ = nullptr;
};

}  // namespace ort_ext
