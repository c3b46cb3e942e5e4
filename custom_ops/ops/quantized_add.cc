#include "ops/quantized_add.h"

#include <algorithm>
#include <cmath>

namespace ort_ext {
namespace {

struct Range {
  float min, max;
  float step, lowest;  // What one code is worth, and what the lowest code stands for.
};

Range read_range(const Tensor& min_input, const Tensor& max_input) {
  const float min = *min_input.as<float>(), max = *max_input.as<float>();
  const float step = (max - min) / 255;
  if (!(step > 0) || std::isinf(step)) {
    fail(min_input.name, " is ", min, " and ", max_input.name, " is ", max,
         ", but the range must be finite and ", max_input.name, " must exceed ", min_input.name);
  }
  return {min, max, step, std::round(min / step) * step};
}

Requantizer::Coefficient split(double value) {
  const double whole = std::floor(value);
  return {static_cast<uint32_t>(static_cast<int64_t>(whole)),
          static_cast<uint32_t>(std::round(std::ldexp(value - whole, Requantizer::kFractionBits)))};
}

uint32_t flip_for(const Tensor& codes) { return codes.type == DType::kInt8 ? 0x80 : 0; }

Input range_input(std::string_view name) {
  return {.name = name, .types = {DType::kFloat32}, .scalar = true};
}

}  // namespace

Schema quantized_add_schema() {
  const std::vector<DType> bytes = Types<uint8_t, int8_t>::codes();
  return {
      .name = "QuantizedAdd",
      .doc =
          "Adds two 8-bit tensors, each with its own type and range, into int32 codes over "
          "[min_z, max_z], with NumPy broadcasting.",
      .types = bytes,
      .inputs = {{"x"},
                 {"y", bytes},
                 range_input("min_x"),
                 range_input("max_x"),
                 range_input("min_y"),
                 range_input("max_y")},
      .outputs = {{"z", DType::kInt32}, {"min_z", DType::kFloat32}, {"max_z", DType::kFloat32}},
      .attributes = {int_attribute("headroom_bits", int64_t{14})},
      .infer_shapes = [](std::span<const StaticInput> inputs, const Attributes&) -> StaticShapes {
        const auto &x = inputs[0].shape, &y = inputs[1].shape;
        return {x && y ? broadcast_shapes(*x, *y) : std::nullopt, Shape{}, Shape{}};
      },
      .check_attributes =
          [](const Attributes& attributes) {
            const int64_t bits = attributes.integer("headroom_bits");
            if (bits < 2 || bits > 23) fail("headroom_bits is ", bits, ", but must be in [2, 23]");
          },
  };
}

QuantizedAddPlan plan_quantized_add(const Context& context) {
  const Tensor &x = context.input(0), &y = context.input(1);
  const std::optional<Shape> shape = broadcast_shapes(x.shape, y.shape);
  if (!shape) {
    fail("x has shape ", x.shape, " and y has shape ", y.shape, ", but they must broadcast");
  }

  const Range a = read_range(context.input(2), context.input(3));
  const Range b = read_range(context.input(4), context.input(5));
  const float largest =
      std::max(std::abs(std::min(a.min, b.min)), std::abs(std::max(a.max, b.max)));
  const auto headroom = static_cast<int>(context.attributes().integer("headroom_bits"));
  const float range = std::ldexp(largest, headroom);
  if (std::isinf(range)) {
    fail("the ranges reach ", largest, ", but max_z, which is 2^", headroom,
         " times that, must be finite in float32");
  }

  const double scale = 4294967295.0 / (2.0 * range);
  const double offset = (double{a.lowest} + b.lowest) * scale + 0.5;  // The half rounds.
  return {plan_elementwise(context.inputs().first(2), *shape),
          {split(a.step * scale), split(b.step * scale), split(offset), flip_for(x), flip_for(y)},
          range};
}

}  // namespace ort_ext
