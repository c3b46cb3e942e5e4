// The back ends of a test library: the CUDA kernels, registered under the CPU provider, with each
// run's tensors copied in and out. It works on a GPU and on the stand-in in host/.
#include <chrono>
#include <map>
#include <memory>
#include <utility>

#include "cuda/backend.h"
#include "cuda/stream.h"
#include "ops/registry.h"
#include "ort/backends.h"

namespace ort_ext::ort {
namespace {

using cuda::check;
using DeviceMemory = std::unique_ptr<void, cudaError_t (*)(void*)>;

// See OrtExtTimeNextRun.
thread_local int timed_repeats = 0;
thread_local double* timed_seconds = nullptr;

DeviceMemory allocate_on_device(size_t bytes) {
  void* address = nullptr;
  if (bytes > 0) check(cudaMalloc(&address, bytes));
  return {address, cudaFree};
}

// A stream, and a twin on the device for each host tensor of one run.
class Stage {
 public:
  Stage() {
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaGetDevice(&kernels_start_on_));
    check(cudaStreamGetDevice(stream, &device_));
  }
  Stage(const Stage&) = delete;
  ~Stage() {
    while (cudaStreamQuery(stream) == cudaErrorNotReady) continue;
    cudaStreamDestroy(stream);
  }

  // Twins are as misaligned as their tensors, and tensors that share memory share a twin.
  void* twin_of(const void* host, size_t bytes) {
    if (bytes == 0) return nullptr;
    const size_t margin = reinterpret_cast<uintptr_t>(host) % 16;
    DeviceMemory& twin = twins_.try_emplace({host, bytes}, nullptr, cudaFree).first->second;
    if (!twin) twin = allocate_on_device(margin + bytes);
    return static_cast<char*>(twin.get()) + margin;
  }

  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    if (bytes == 0) return;
    check(cudaSetDevice(device_));
    check(cudaMemcpyAsync(to, from, bytes, kind, stream));
    drain();
    check(cudaSetDevice(kernels_start_on_));
  }

  // It polls, so that the emulator counts only the kernels' own waits.
  void drain() {
    cudaError_t status;
    while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady) continue;
    check(status);
  }

  cudaStream_t stream;

 private:
  int device_, kernels_start_on_;
  std::map<std::pair<const void*, size_t>, DeviceMemory> twins_;
};

std::vector<Tensor> upload(const Context& host, const Schema& schema, Stage& stage) {
  std::vector<Tensor> inputs(host.inputs().begin(), host.inputs().end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i] || schema.input(i).scalar) continue;
    const size_t bytes = inputs[i].size() * size_of(inputs[i].type);
    void* twin = stage.twin_of(inputs[i].data, bytes);
    stage.copy(twin, inputs[i].data, bytes, cudaMemcpyHostToDevice);
    inputs[i].data = twin;
  }
  return inputs;
}

class StagedContext final : public Context {
 public:
  StagedContext(Context& host, const Schema& schema, Stage& stage)
      : Context(upload(host, schema, stage), host.attributes(), host.any_state()),
        host_(host),
        schema_(schema),
        stage_(stage) {}

  void* output(size_t index, const Shape& shape) override {
    if (!outputs_.contains(index)) {
      void* data = host_.output(index, shape);
      const size_t bytes = product(shape) * size_of(schema_.output(index).type_for(input(0).type));
      outputs_[index] = {data, stage_.twin_of(data, bytes), bytes};
    }
    return outputs_[index].twin;
  }

  size_t output_count() const override { return host_.output_count(); }
  void* stream() override { return stage_.stream; }

  double seconds_per_run(const Kernel& kernel, int repeats) {
    check(cudaStreamSynchronize(stage_.stream));
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) {
      kernel.run(*this);
    }
    check(cudaStreamSynchronize(stage_.stream));
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
           repeats;
  }

  void download() {
    stage_.drain();
    for (const auto& [index, output] : outputs_) {
      stage_.copy(output.host, output.twin, output.bytes, cudaMemcpyDeviceToHost);
    }
  }

 private:
  struct StagedOutput {
    void *host, *twin;
    size_t bytes;
  };

  void* allocate(size_t) override { fail("a CUDA kernel asked for the provider's scratch"); }

  void run_tasks(int64_t, void*, void (*)(void*, size_t)) override {
    fail("a CUDA kernel asked for the CPU's threads");
  }

  Context& host_;
  const Schema& schema_;
  Stage& stage_;
  std::map<size_t, StagedOutput> outputs_;
};

void run_staged(const Kernel& kernel, Context& host) {
  const int repeats = std::exchange(timed_repeats, 0);
  Stage stage;
  StagedContext context(host, *std::ranges::find(schemas(), kernel.op, &Schema::name), stage);
  kernel.run(context);
  if (repeats > 0) *timed_seconds = context.seconds_per_run(kernel, repeats);
  context.download();
}

// A Kernel holds a bare function, so each needs one of its own.
template <size_t... kIndices>
std::vector<Kernel> staged_kernels(std::index_sequence<kIndices...>) {
  const std::vector<void (*)(Context&)> runs = {
      [](Context& host) { run_staged(cuda::kernels()[kIndices], host); }...};
  std::vector<Kernel> kernels = cuda::kernels();
  for (size_t i = 0; i < kernels.size(); ++i) kernels[i].run = runs.at(i);
  return kernels;
}

}  // namespace

std::vector<Backend> backends() {
  static const auto& kernels = *new std::vector(staged_kernels(std::make_index_sequence<128>{}));
  return {{"CPUExecutionProvider", &kernels, cuda::can_run}};
}

std::string describe_backends() { return concat(R"("cuda": )", cuda::describe()); }

// The next kernel that this thread runs is repeated on the same device memory, and timed.
extern "C" [[gnu::visibility("default")]] void OrtExtTimeNextRun(int repeats, double* seconds) {
  timed_repeats = repeats;
  timed_seconds = seconds;
}

}  // namespace ort_ext::ort
