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
  std::unique_ptr<NodeState> state = nullptr;
};

std::vector<bool> find_constant_inputs(const OrtKernelInfo* node) {
  size_t count = 0;
  check(api().KernelInfo_GetInputCount(node, &count));
  std::vector<bool> constant(count);
  for (size_t i = 0; i < count; ++i) {
    int is_constant = 0;
    const OrtValue* value = nullptr;
    constant[i] =
        succeeds(api().KernelInfoGetConstantInput_tensor(node, i, &is_constant, &value)) &&
        is_constant;
  }
  return constant;
}

Node* make_node(const Adapter& adapter, const OrtKernelInfo* info) {
  auto node = std::make_unique<Node>(Node{adapter, read_attributes(adapter.schema, info)});
  if (adapter.kernel.prepare) {
    node->state =
        adapter.kernel.prepare({adapter.type, node->attributes, find_constant_inputs(info)});
  }
  return node.release();
}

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
  GetVariadicInputMinArity = [](const OrtCustomOp* op) -> int {
    return !self(op).schema.inputs.back().optional;
  };
  GetVariadicInputHomogeneity = [](const OrtCustomOp* op) -> int {
    return self(op).schema.inputs.back().types.empty();
  };
  GetInputMemoryType = [](const OrtCustomOp* op, size_t index) {
    return self(op).schema.inputs[index].scalar ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };

  GetOutputTypeCount = [](const OrtCustomOp* op) { return self(op).schema.outputs.size(); };
  GetOutputType = [](const OrtCustomOp* op, size_t index) {
    return to_runtime(self(op).schema.outputs[index].type_for(self(op).type));
  };
  GetOutputCharacteristic = [](const OrtCustomOp* op, size_t index) {
    return self(op).schema.outputs[index].variadic ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_REQUIRED;
  };
  GetVariadicOutputMinArity = GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 1; };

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
    return status_of(self(op).schema.name, [&] { *node = make_node(self(op), info); });
  };
  KernelComputeV2 = [](void* state, OrtKernelContext* runtime) {
    const Node& node = *static_cast<const Node*>(state);
    const Adapter& adapter = node.adapter;
    return status_of(adapter.schema.name, [&] {
      run_kernel(adapter.schema, adapter.kernel, node.attributes, node.state.get(), runtime);
    });
  };
  KernelDestroy = [](void* state) { delete static_cast<Node*>(state); };
}

}  // namespace ort_ext::ort
