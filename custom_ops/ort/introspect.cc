// The entry points through which Python learns the schemas, so that it never restates them. Each
// returns JSON that is valid until the thread's next call; a failure is {"error": message}.
#include <algorithm>
#include <bit>

#include "core/json.h"
#include "ops/program.h"
#include "ops/registry.h"
#include "ort/backends.h"

namespace ort_ext::ort {
namespace {

std::string code(DType type) { return to_text(static_cast<int>(type)); }

std::string describe_input(const Input& input) {
  return concat(R"({"name": )", json::quote(input.name), R"(, "types": )",
                json::list(input.types, code), R"(, "optional": )", json::boolean(input.optional),
                R"(, "scalar": )", json::boolean(input.scalar), R"(, "variadic": )",
                json::boolean(input.variadic), "}");
}

std::string describe_attribute(const Attribute& attribute) {
  constexpr const char* kKinds[] = {"float", "int", "choice", "text"};
  std::string value = "null";
  if (const auto* real = std::get_if<float>(&attribute.default_value)) value = to_text(*real);
  if (const auto* whole = std::get_if<int64_t>(&attribute.default_value)) {
    value = attribute.choices.empty() ? to_text(*whole) : json::quote(attribute.choices[*whole]);
  }
  return concat(R"({"name": )", json::quote(attribute.name), R"(, "kind": )",
                json::quote(kKinds[static_cast<int>(attribute.kind)]), R"(, "default": )", value,
                R"(, "required": )", json::boolean(attribute.required), R"(, "choices": )",
                json::list(attribute.choices, json::quote), "}");
}

std::string describe_schema(const Schema& schema) {
  // An output's types line up with the operator's own.
  const auto describe_output = [&](const Output& output) {
    return concat(R"({"name": )", json::quote(output.name), R"(, "types": )",
                  json::list(schema.types, [&](DType own) { return code(output.type_for(own)); }),
                  R"(, "variadic": )", json::boolean(output.variadic), "}");
  };
  return concat(R"({"name": )", json::quote(schema.name), R"(, "doc": )", json::quote(schema.doc),
                R"(, "types": )", json::list(schema.types, code), R"(, "inputs": )",
                json::list(schema.inputs, describe_input), R"(, "outputs": )",
                json::list(schema.outputs, describe_output), R"(, "attributes": )",
                json::list(schema.attributes, describe_attribute), "}");
}

std::string describe_backend(const Backend& backend) {
  const auto name = [](const Kernel& kernel) { return json::quote(kernel.op); };
  return concat(R"({"provider": )", json::quote(backend.provider), R"(, "operators": )",
                json::list(*backend.kernels, name), "}");
}

std::string describe_step(const StepInfo& step) {
  return concat(R"({"name": )", json::quote(step.name), R"(, "operands": )",
                json::quote(step.operands), R"(, "numbers": )",
                json::list(step.numbers, json::quote), R"(, "is_elementwise": )",
                json::boolean(step.formula >= 0), "}");
}

// JSON has no infinities, so the numbers are given by their bits.
std::string describe_statement(const Statement& statement) {
  const auto bits = [](double number) { return to_text(std::bit_cast<int64_t>(number)); };
  return concat(R"({"step": )", json::quote(statement.step->name), R"(, "operands": )",
                json::list(statement.operands, to_text<int>), R"(, "numbers": )",
                json::list(statement.numbers, bits), R"(, "width": )", statement.width,
                R"(, "is_input": )", json::boolean(statement.step->takes_input()),
                R"(, "is_output": )", json::boolean(statement.step->makes_output()), "}");
}

template <class Function>
const char* answer(Function function) noexcept {
  thread_local std::string text;
  try {
    text = function();
  } catch (const std::exception& error) {
    text = concat(R"({"error": )", json::quote(error.what()), "}");
  }
  return text.c_str();
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] const char* OrtExtSchemas() {
  return answer([] {
    return concat(R"({"domain": )", json::quote(kDomain), R"(, "opset": )", kOpset,
                  R"(, "schemas": )", json::list(schemas(), describe_schema), R"(, "steps": )",
                  json::list(program_steps(), describe_step), "}");
  });
}

[[gnu::visibility("default")]] const char* OrtExtParseProgram(const char* text, size_t size) {
  return answer([&] {
    return concat(R"({"statements": )",
                  json::list(parse_program({text, size}).statements, describe_statement), "}");
  });
}

// Apart from OrtExtSchemas because it asks the CUDA driver, which is slow.
[[gnu::visibility("default")]] const char* OrtExtDescribe() {
  return answer([] {
    return concat(R"({"version": )", json::quote(ORT_EXT_VERSION), ", ", describe_backends(),
                  R"(, "backends": )", json::list(backends(), describe_backend), "}");
  });
}

// Applies a shape rule. `numbers` starts with the number of inputs, omitted ones included. For each
// it holds: whether it is present, its count (see StaticInput), its rank or -1, and its sizes. Then
// for each attribute that is no float: whether it is set, and its value or its choice's position.
// The value of a text is its length, and its bytes are in `text`.
[[gnu::visibility("default")]] const char* OrtExtInferShapes(const char* op, const int64_t* numbers,
                                                             const char* text) {
  return answer([&] {
    const auto schema = std::ranges::find(schemas(), op, &Schema::name);
    if (schema == schemas().end()) fail("there is no operator ", op);
    std::vector<StaticInput> inputs(*numbers++);
    for (StaticInput& input : inputs) {
      input.present = *numbers++;
      input.count = *numbers++;
      if (const int64_t rank = *numbers++; rank >= 0) {
        input.shape = Shape(numbers, numbers + rank);
        numbers += rank;
      }
    }
    Attributes attributes(schema->attributes);
    for (size_t i = 0; i < schema->attributes.size(); ++i) {
      if (schema->attributes[i].kind == Attribute::Kind::kFloat) continue;
      if (numbers[0]) attributes.values[i] = numbers[1];
      if (schema->attributes[i].kind == Attribute::Kind::kText)
        attributes.values[i] = std::string(text, numbers[1]);
      numbers += 2;
    }
    const auto to_json = [](const std::optional<Shape>& shape) {
      return shape ? to_text(*shape) : "null";
    };
    return concat(R"({"shapes": )", json::list(schema->infer_shapes(inputs, attributes), to_json),
                  "}");
  });
}

}  // extern "C"
}  // namespace ort_ext::ort
