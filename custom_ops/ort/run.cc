#include "ort/run.h"

namespace ort_ext::ort {
namespace {

const OrtValue* input_value(OrtKernelContext* runtime, size_t index) {
  const OrtValue* value = nullptr;
  check(api().KernelContext_GetInput(runtime, index, &value));
  return value;
}

Tensor view_of(const OrtValue* value, std::string_view name) {
  if (value == nullptr) return {name, DType::kUndefined, {}};
  ONNXTensorElementDataType type;
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  check(api().GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  Tensor tensor = {name, static_cast<DType>(type), Shape(sizes, sizes + rank)};
  check(api().GetTensorData(value, &tensor.data));
  return tensor;
}

std::vector<Tensor> read_inputs(const Schema& schema, OrtKernelContext* runtime) {
  size_t given = 0;
  check(api().KernelContext_GetInputCount(runtime, &given));
  std::vector<Tensor> inputs;
  inputs.reserve(schema.input_count(given));
  for (size_t i = 0; i < schema.input_count(given); ++i) {
    inputs.push_back(view_of(i < given ? input_value(runtime, i) : nullptr, schema.input(i).name));
  }
  check_inputs(schema, inputs);
  return inputs;
}

class RuntimeContext final : public Context {
 public:
  RuntimeContext(const Schema& schema, const Attributes& attributes, const NodeState* state,
                 OrtKernelContext* runtime)
      : Context(read_inputs(schema, runtime), attributes, state),
        schema_(schema),
        runtime_(runtime) {}

  ~RuntimeContext() {
    for (void* block : scratch_) allocator_->Free(allocator_.get(), block);
  }

  size_t output_count() const override {
    size_t count = 0;
    check(api().KernelContext_GetOutputCount(runtime_, &count));
    return count;
  }

  void* output(size_t index, const Shape& shape) override {
    OrtValue* value = nullptr;
    try {
      check(api().KernelContext_GetOutput(runtime_, index, shape.data(), shape.size(), &value));
    } catch (const std::runtime_error& error) {
      fail("could not get memory for ", schema_.output(index).name, " of shape ", shape, ": ",
           error.what());
    }
    if (value == nullptr) fail("the output ", schema_.output(index).name, " is required");
    void* data = nullptr;
    check(api().GetTensorMutableData(value, &data));
    return data;
  }

  void log(std::string_view what, std::string_view value) override {
    const OrtLogger* logger = nullptr;
    OrtLoggingLevel level;
    check(api().KernelContext_GetLogger(runtime_, &logger));
    check(api().Logger_GetLoggingSeverityLevel(logger, &level));
    if (level != ORT_LOGGING_LEVEL_VERBOSE) return;
    const std::string message = concat(schema_.name, " ", what, ": ", value);
    check(api().Logger_LogMessage(logger, level, message.c_str(), ORT_TSTR("ort-ext"), 0, ""));
  }

  void* stream() override {
    void* stream = nullptr;
    check(api().KernelContext_GetGPUComputeStream(runtime_, &stream));
    return stream;
  }

 private:
  // GetScratchBuffer would abort the process when memory runs out.
  void* allocate(size_t bytes) override {
    if (bytes == 0) return nullptr;
    if (!allocator_) {
      const OrtMemoryInfo* memory = nullptr;  // Input 0 is always in the provider's memory.
      check(api().GetTensorMemoryInfo(input_value(runtime_, 0), &memory));
      OrtAllocator* allocator = nullptr;
      check(api().KernelContext_GetAllocator(runtime_, memory, &allocator));
      allocator_.reset(allocator);
    }
    scratch_.reserve(scratch_.size() + 1);
    void* block = nullptr;
    if (!succeeds(api().AllocatorAlloc(allocator_.get(), bytes, &block)) || block == nullptr) {
      fail("could not get ", bytes, " bytes of scratch memory");
    }
    return scratch_.emplace_back(block);
  }

  void run_tasks(int64_t count, void* state, void (*task)(void*, size_t)) override {
    check(api().KernelContext_ParallelFor(runtime_, task, count, /*num_batch=*/0, state));
  }

  const Schema& schema_;
  OrtKernelContext* runtime_;
  Owned<OrtAllocator> allocator_{nullptr, api().ReleaseAllocator};
  std::vector<void*> scratch_;
};

}  // namespace

void run_kernel(const Schema& schema, const Kernel& kernel, const Attributes& attributes,
                const NodeState* state, OrtKernelContext* runtime) {
  RuntimeContext context(schema, attributes, state, runtime);
  kernel.run(context);
}

}  // namespace ort_ext::ort
