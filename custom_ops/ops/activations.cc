#include "ops/activations.h"

#include <cmath>

namespace ort_ext {
namespace {

struct Activation {
  std::string_view name;
  std::string_view formula;
  std::vector<Attribute> attributes = {};
  void (*check_attributes)(const Attributes&) = nullptr;
  void (*check_gradient_attributes)(const Attributes&) = check_attributes;
  std::string_view gradient_reads = "x";  // "y" where the slope is cheaper from the output.
  std::vector<Input> parameters = {};     // Further inputs, which broadcast to x.
  bool takes_integers = false;
};

// Otherwise the sign of y does not tell which branch gave it.
void check_alpha_is_positive(const Attributes& attributes) {
  const float alpha = attributes.real("alpha");
  if (!(alpha > 0) || std::isinf(alpha)) {
    fail("alpha is ", alpha, ", but must be positive and finite");
  }
}

void check_line_is_finite(const Attributes& attributes) {
  for (std::string_view name : {"alpha", "beta"}) {
    const float value = attributes.real(name);
    if (!std::isfinite(value)) fail(name, " is ", value, ", but must be finite");
  }
}

void check_bounds_are_ordered(const Attributes& attributes) {
  const float lower = attributes.real("lower"), upper = attributes.real("upper");
  if (lower > upper) fail("lower is ", lower, ", but must not exceed upper, ", upper);
}

std::vector<Activation> activations() {
  const std::vector bounds = {float_attribute("lower", -0.5f), float_attribute("upper", 0.5f)};
  return {
      {"Lisht", "x tanh(x)"},
      {.name = "Selu",
       .formula = "1.0507 x, or 1.7581 (exp(x) - 1) for x < 0",
       .gradient_reads = "y"},
      {.name = "Elu",
       .formula = "x, or alpha (exp(x) - 1) for x < 0",
       .attributes = {float_attribute("alpha", 1.0f)},
       .check_gradient_attributes = check_alpha_is_positive,
       .gradient_reads = "y"},
      {"Relu", "max(x, 0)"},
      {"Relu6", "x clamped to [0, 6]"},
      {"HardSigmoid",
       "alpha x + beta clamped to [0, 1]",
       {float_attribute("alpha", 0.2f), float_attribute("beta", 0.5f)},
       check_line_is_finite},
      {.name = "RationalTanh",
       .formula = "1.7159 sign(u) (1 - 1 / (1 + abs(u) + u^2 + 1.41645 u^4)) with u = 2x/3",
       .takes_integers = true},
      {"RectifiedTanh", "max(0, tanh(x))"},
      {"Softplus", "ln(1 + exp(x))"},
      {"Mish", "x tanh(ln(1 + exp(x)))"},
      {"TanhShrink", "x - tanh(x)"},
      {"SoftShrink", "x - lower below lower, x - upper above upper, and 0 between them", bounds,
       check_bounds_are_ordered},
      {"HardShrink", "x outside [lower, upper], and 0 inside", bounds, check_bounds_are_ordered},
      {.name = "Snake",
       .formula = "x + scale sin(alpha x)^2; scale defaults to 1 / alpha, and both broadcast to x",
       .parameters = {{"alpha"}, {.name = "scale", .optional = true}}},
  };
}

}  // namespace

std::vector<Schema> activation_schemas() {
  std::vector<Schema> schemas;
  for (const Activation& activation : activations()) {
    Schema forward = {
        .name = std::string(activation.name),
        .doc = concat("y = ", activation.formula, "."),
        .types = FloatTypes::codes(),
        .inputs = {{"x"}},
        .outputs = {{"y"}},
        .attributes = activation.attributes,
        .infer_shapes = shape_of_input<0>,
        .check_attributes = activation.check_attributes,
        .in_place = true,
    };
    forward.inputs.insert(forward.inputs.end(), activation.parameters.begin(),
                          activation.parameters.end());

    Schema gradient = forward;
    gradient.name += "Grad";
    gradient.doc = concat("dx = dy times the slope of ", activation.name, ", given its ",
                          activation.gradient_reads == "x" ? "input x." : "output y.");
    gradient.inputs[0].name = activation.gradient_reads;
    gradient.inputs.insert(gradient.inputs.begin(), Input{"dy"});
    gradient.outputs = {{"dx"}};
    gradient.check_attributes = activation.check_gradient_attributes;

    if (activation.takes_integers) {
      forward.types = float_and_integer_codes();
      forward.outputs[0].integers_give_float32 = true;
    }
    schemas.insert(schemas.end(), {forward, gradient});
  }
  return schemas;
}

ElementwisePlan plan_activation(const Context& context) {
  return plan_elementwise(context.inputs(), context.input(0).shape);
}

ElementwisePlan plan_activation_gradient(const Context& context) {
  require_same_shape(context.input(0), context.input(1));
  return plan_activation(context);
}

}  // namespace ort_ext
