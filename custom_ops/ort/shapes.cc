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

int64_t read_integer(const OrtOpAttr* given) {
  int64_t value = 0;
  size_t size = 0;
  check(api().ReadOpAttr(given, ORT_OP_ATTR_INT, &value, sizeof(value), &size));
  return value;
}

AttributeValue read_string(const OrtOpAttr* given, const Attribute& attribute) {
  size_t size = 0;
  succeeds(api().ReadOpAttr(given, ORT_OP_ATTR_STRING, nullptr, 0, &size));  // It tells the size.
  std::string text(size, '\0');
  check(api().ReadOpAttr(given, ORT_OP_ATTR_STRING, text.data(), text.size(), &size));
  if (attribute.kind == Attribute::Kind::kText) return text;
  const auto choice = std::ranges::find(attribute.choices, text);
  if (choice == attribute.choices.end()) fail(attribute.name, " is none of its choices");
  return int64_t{choice - attribute.choices.begin()};
}

// No shape depends on a float.
Attributes read_shaping_attributes(const Schema& schema, OrtShapeInferContext* node) {
  Attributes attributes(schema.attributes);
  for (size_t i = 0; i < schema.attributes.size(); ++i) {
    const Attribute& attribute = schema.attributes[i];
    const OrtOpAttr* given = nullptr;
    const std::string name(attribute.name);
    if (attribute.kind == Attribute::Kind::kFloat ||
        !succeeds(api().ShapeInferContext_GetAttribute(node, name.c_str(), &given)) ||
        given == nullptr) {
      continue;
    }
    attributes.values[i] = attribute.kind == Attribute::Kind::kInt ? read_integer(given)
                                                                   : read_string(given, attribute);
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
  std::vector<StaticInput> inputs(schema.input_count(given));
  for (size_t i = 0; i < std::min(given, inputs.size()); ++i)
    inputs[i] = read_input(node, i, names);

  const StaticShapes shapes = schema.infer_shapes(inputs, read_shaping_attributes(schema, node));
  // The runtime does not say how many outputs the node has, and one too many would crash it.
  for (size_t i = 0; i < std::min(shapes.size(), schema.outputs.size()); ++i) {
    // The runtime would take an unknown size for a literal -1, and fold Shape nodes to it.
    if (!shapes[i] || std::ranges::count(*shapes[i], kUnknownSize) > 0) continue;
    write_output(node, i, schema.output(i).type_for(own_type(node)), *shapes[i], names);
  }
}

}  // namespace ort_ext::ort
