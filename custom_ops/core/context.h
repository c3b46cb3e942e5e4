// All that a kernel sees of the runtime, and all that the runtime sees of a back end.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/schema.h"
#include "core/tensor.h"

namespace ort_ext {

// What a kernel keeps for one node from run to run. Any number of runs may read it at once.
struct NodeState {
  virtual ~NodeState() = default;
};

// A node, as it is known when the session is made.
struct NodeInfo {
  DType type;
  const Attributes& attributes;
  std::vector<bool> constant_inputs;

  // Whether the input is an initializer that no run can override.
  bool is_constant(size_t input) const {
    return input < constant_inputs.size() && constant_inputs[input];
  }
};

// One run of one node. There is an input for each in the schema, and its type has been checked.
class Context {
 public:
  const Tensor& input(size_t index) const { return inputs_[index]; }
  std::span<const Tensor> inputs() const { return inputs_; }
  const Attributes& attributes() const { return attributes_; }

  // What the kernel's `prepare` made.
  template <class State>
  const State& state() const {
    return static_cast<const State&>(*state_);
  }

  const NodeState* any_state() const { return state_; }

  virtual size_t output_count() const = 0;

  // Allocates an output in the provider's memory. Call it once for each.
  virtual void* output(size_t index, const Shape& shape) = 0;

  // Uninitialized memory of the provider, 64-byte aligned, released when the kernel returns.
  // Not for use inside a task.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(static_cast<size_t>(count) * sizeof(T)));
  }

  // Calls task(0) to task(count - 1) on the session's threads, in any order. A task must not
  // throw: the runtime would hang.
  template <class Task>
  void parallel_for(int64_t count, Task task) {
    if (count == 1) return task(int64_t{0});
    if (count > 1) {
      run_tasks(count, &task, [](void* state, size_t index) noexcept {
        (*static_cast<Task*>(state))(static_cast<int64_t>(index));
      });
    }
  }

  // Calls task(begin, end) for even pieces of [0, size), each of at least `grain`, if there is that
  // much. The pieces depend on nothing else, so neither can a result.
  template <class Task>
  void parallel_for_ranges(int64_t size, int64_t grain, Task task) {
    constexpr int64_t kMaxTasks = 256;
    if (size == 0) return;
    const int64_t piece = divide_up(size, std::clamp<int64_t>(size / grain, 1, kMaxTasks));
    parallel_for(divide_up(size, piece),
                 [&](int64_t i) { task(i * piece, std::min(size, (i + 1) * piece)); });
  }

  // Writes "what: value" to the session's log, if that is verbose.
  virtual void log(std::string_view /*what*/, std::string_view /*value*/) {}

  // The provider's compute stream: a cudaStream_t for CUDA.
  virtual void* stream() = 0;

 protected:
  Context(std::vector<Tensor> inputs, const Attributes& attributes,
          const NodeState* state = nullptr)
      : inputs_(std::move(inputs)), attributes_(attributes), state_(state) {}
  ~Context() = default;

  virtual void* allocate(size_t bytes) = 0;
  virtual void run_tasks(int64_t count, void* state, void (*task)(void*, size_t)) = 0;

 private:
  std::vector<Tensor> inputs_;
  const Attributes& attributes_;
  const NodeState* state_;
};

// Serves every type of its operator.
struct Kernel {
  std::string op;
  void (*run)(Context&);
  std::unique_ptr<NodeState> (*prepare)(const NodeInfo&) = nullptr;
};

struct Backend {
  const char* provider;
  const std::vector<Kernel>* kernels;  // Lives as long as the library.
  bool (*can_run)() = nullptr;         // Whether this machine can run them, if that is in doubt.
};

}  // namespace ort_ext
