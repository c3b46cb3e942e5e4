#include "ort/adapter.h"

#include "ort/attributes.h"
#include "ort/run.h"
#include "ort/shapes.h"

namespace ort_ext::ort {
namespace {

// Never changed by a run, so any number of threads may share it.
struct Node {
  const Adapter& adapter;
  Attributes attributes;
};

const Adapter& self(const OrtCustomOp* op) { return *static_cast<const Adapter*>(op); }

ONNXTensorElementDataType to_runtime(DType type) {
  return static_cast<ONNXTensorElementDataType>(type);
}

}  // namespace

Adapter::Adapter(const Schema& schema, const Kernel& kernel, const Backend& backend, DType type)
    : OrtCustomOp{}, schema(schema), kernel(kernel), backend(backend), type(type) {
  version = kApiVersion;
  GetName = [](const OrtCustomOp* op) { return self(op).schema.name.c_str(); };
  // Asked when a session is made, so a host may still fork after registering. A provider that has
  // no kernel for a node leaves it to the CPU.
  GetExecutionProviderType = [](const OrtCustomOp* op) {
    const Backend& backend = self(op).backend;
    return !backend.can_run || backend.can_run() ? backend.provider : "NoExecutionProvider";
  };
  GetStartVersion = [](const OrtCustomOp*) { return kOpset; };

  GetInputTypeCount = [](const OrtCustomOp* op) { return self(op).schema.inputs.size(); };
  // Input 0 picks the kernel. check_inputs() judges the others, with better messages, and without
  // a registration for each pairing of index types.
  GetInputType = [](const OrtCustomOp* op, size_t index) {
    return to_runtime(index == 0 ? self(op).type : DType::kUndefined);
  };
  GetInputCharacteristic = [](const OrtCustomOp* op, size_t index) {
    const Input& input = self(op).schema.inputs[index];
    if (input.variadic) return INPUT_OUTPUT_VARIADIC;
    return input.optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
  };
  GetVariadicInputMinArity = [](const OrtCustomOp*) { return 1; };
  GetVariadicInputHomogeneity = [](const OrtCustomOp*) { return 1; };
  GetInputMemoryType = [](const OrtCustomOp* op, size_t index) {
    return self(op).schema.inputs[index].scalar ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };

  GetOutputTypeCount = [](const OrtCustomOp* op) { return self(op).schema.outputs.size(); };
  GetOutputType = [](const OrtCustomOp* op, size_t index) {
    return to_runtime(self(op).schema.outputs[index].type_for(self(op).type));
  };
  GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };

  if (schema.in_place && schema.outputs[0].type_for(type) == type) {
    GetMayInplace = [](int** inputs, int** outputs) {
      static int first = 0;
      *inputs = *outputs = &first;
      return size_t{1};
    };
    ReleaseMayInplace = [](int*, int*) {};
  }

  InferOutputShapeFn = [](const OrtCustomOp* op, OrtShapeInferContext* node) -> OrtStatus* {
    // The runtime would leak a status from here. The kernel reports the same faults.
    succeeds(status_of(self(op).schema.name, [&] { infer_shapes(self(op).schema, node); }));
    return nullptr;
  };

  CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info,
                      void** node) {
    return status_of(self(op).schema.name,
                     [&] { *node = new Node{self(op), read_attributes(self(op).schema, info)}; });
  };
  KernelComputeV2 = [](void* state, OrtKernelContext* runtime) {
    const Node& node = *static_cast<const Node*>(state);
    const Adapter& adapter = node.adapter;
    return status_of(adapter.schema.name,
                     [&] { run_kernel(adapter.schema, adapter.kernel, node.attributes, runtime); });
  };
  KernelDestroy = [](void* state) { delete static_cast<Node*>(state); };
}

}  // namespace ort_ext::ort
