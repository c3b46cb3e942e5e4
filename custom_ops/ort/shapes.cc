#include "ort/shapes.h"

#include <algorithm>

namespace ort_ext::ort {
namespace {

// Numbers the dimensions' names, as shape rules take them.
class DimensionNames {
 public:
  int64_t code_for(const char* name) {
    if (name == nullptr || *name == '\0') return kUnknownSize;
    const int64_t position = std::ranges::find(names_, name) - names_.begin();
    if (position == std::ssize(names_)) names_.emplace_back(name);
    return kUnknownSize - 1 - position;
  }

  const char* name_for(int64_t size) const {
    return size < kUnknownSize ? names_[kUnknownSize - 1 - size].c_str() : "";
  }

 private:
  std::vector<std::string> names_;
};

StaticInput read_input(OrtShapeInferContext* node, size_t index, DimensionNames& names) {
  OrtTensorTypeAndShapeInfo* info = nullptr;  // The context owns it.
  if (!succeeds(api().ShapeInferContext_GetInputTypeShape(node, index, &info))) return {};
  ONNXTensorElementDataType type;
  check(api().GetTensorElementType(info, &type));
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED) return {};

  // An unknown rank looks like rank 0 here, even to TensorTypeAndShape_HasShape.
  Shape shape = shape_of(info);
  if (shape.empty()) return {true, std::nullopt};
  std::vector<const char*> given(shape.size());
  check(api().GetSymbolicDimensions(info, given.data(), given.size()));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0) shape[axis] = names.code_for(given[axis]);
  }
  return {true, shape};
}

Attributes read_integer_attributes(const Schema& schema, OrtShapeInferContext* node) {
  Attributes attributes(schema.attributes);
  for (size_t i = 0; i < schema.attributes.size(); ++i) {
    const OrtOpAttr* attribute = nullptr;
    const std::string name(schema.attributes[i].name);
    if (schema.attributes[i].kind != Attribute::Kind::kInt ||
        !succeeds(api().ShapeInferContext_GetAttribute(node, name.c_str(), &attribute)) ||
        attribute == nullptr) {
      continue;
    }
    int64_t value = 0;
    size_t size = 0;
    check(api().ReadOpAttr(attribute, ORT_OP_ATTR_INT, &value, sizeof(value), &size));
    attributes.values[i] = value;
  }
  return attributes;
}

void write_output(OrtShapeInferContext* node, size_t index, DType type, Shape shape,
                  const DimensionNames& names) {
  std::vector<const char*> given;
  for (int64_t& size : shape) {
    given.push_back(names.name_for(size));
    size = std::max(size, kUnknownSize);
  }
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api().CreateTensorTypeAndShapeInfo(&info));
  const Owned<OrtTensorTypeAndShapeInfo> owned(info, api().ReleaseTensorTypeAndShapeInfo);
  check(api().SetTensorElementType(info, static_cast<ONNXTensorElementDataType>(type)));
  check(api().SetDimensions(info, shape.data(), shape.size()));
  check(api().SetSymbolicDimensions(info, given.data(), given.size()));
  check(api().ShapeInferContext_SetOutputTypeShape(node, index, info));
}

DType own_type(OrtShapeInferContext* node) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api().ShapeInferContext_GetInputTypeShape(node, 0, &info));
  ONNXTensorElementDataType type;
  check(api().GetTensorElementType(info, &type));
  return static_cast<DType>(type);
}

}  // namespace

void infer_shapes(const Schema& schema, OrtShapeInferContext* node) {
  size_t given = 0;
  check(api().ShapeInferContext_GetInputCount(node, &given));
  DimensionNames names;
  std::vector<StaticInput> inputs(schema.inputs.size());
  for (size_t i = 0; i < std::min(given, inputs.size()); ++i)
    inputs[i] = read_input(node, i, names);

  const StaticShapes shapes = schema.infer_shapes(inputs, read_integer_attributes(schema, node));
  for (size_t i = 0; i < shapes.size(); ++i) {
    // The runtime would take an unknown size for a literal -1, and fold Shape nodes to it.
    if (!shapes[i] || std::ranges::count(*shapes[i], kUnknownSize) > 0) continue;
    write_output(node, i, schema.outputs[i].type_for(own_type(node)), *shapes[i], names);
  }
}

}  // namespace ort_ext::ort
