// Pooling over the spatial axes of images [batch, spatial..., channels].
#include <limits>

#include "executor/graph/formulas.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"
#include "executor/ops/window_geometry.h"

namespace fedlane {
namespace {

constexpr int64_t kBlockPixels = 1024;

// The sums take an optional second input, as max_pool gives it: the one tap that counts in each.
absl::Status CheckChoices(const OpCall& call, const Shape& pooled) {
  FL_REQUIRE((call.inputs.size() == 1 ||
              (call.inputs.size() == 2 && call.inputs[1] == TensorType{DType::kInt32, pooled})),
             "cannot take ", TypesText(call.inputs));
  return absl::OkStatus();
}

// `op` on the gradient of the first output, with the same choices.
Values PoolGradient(const Backprop& step, std::string_view op, const Values& choices) {
  Attributes attributes = step.attributes;
  if (attributes.erase("shape") == 0) attributes["shape"] = step.inputs[0].shape();
  return {Apply(op, Join({{step.gradients[0]}, choices}), attributes)};
}

Values ChoicesOf(const Backprop& step) { return {step.inputs.begin() + 1, step.inputs.end()}; }

Kernel LowerMaxPool(const OpCall& call, const cpu::Kernels& kernels) {
  const WindowGeometry geometry(call.attributes, call.inputs[0].shape, kBlockPixels, kernels);
  const auto run = [geometry, &kernels](const Operands& operands) {
    const float* image =
        geometry.Padded(operands, operands.in<float>(0), -std::numeric_limits<float>::infinity());
    return geometry.ForEachBlock(operands, [&](const cpu::Windows& windows, int64_t first) {
      const int64_t at = first * windows.channels;
      kernels.window_max(windows, image, operands.out<float>(0) + at,
                         operands.out<int32_t>(1) + at);
    });
  };
  return {run, geometry.scratch_bytes()};
}

Kernel LowerSumPool(const OpCall& call, const cpu::Kernels& kernels) {
  const WindowGeometry geometry(call.attributes, call.inputs[0].shape, kBlockPixels, kernels);
  const auto run = [geometry, &kernels,
                    chooses = call.inputs.size() > 1](const Operands& operands) {
    const float* image = geometry.Padded(operands, operands.in<float>(0), 0);
    return geometry.ForEachBlock(operands, [&](const cpu::Windows& windows, int64_t first) {
      const int64_t at = first * windows.channels;
      kernels.window_sum(windows, {.chosen = chooses ? operands.in<int32_t>(1) + at : nullptr},
                         image, operands.out<float>(0) + at);
    });
  };
  return {run, geometry.scratch_bytes()};
}

Kernel LowerSpread(const OpCall& call, const cpu::Kernels& kernels) {
  const WindowGeometry geometry(call.attributes, call.outputs[0].shape, kBlockPixels, kernels);
  const auto run = [geometry, &kernels,
                    chooses = call.inputs.size() > 1](const Operands& operands) {
    float* image = geometry.PaddedZeros(operands, operands.out<float>(0));
    absl::Status status = geometry.ForEachBlock(operands, [&](const cpu::Windows& windows,
                                                              int64_t first) {
      const int64_t at = first * windows.channels;
      kernels.window_spread(windows, {.chosen = chooses ? operands.in<int32_t>(1) + at : nullptr},
                            operands.in<float>(0) + at, image);
    });
    geometry.Crop(image, operands.out<float>(0));
    return status;
  };
  return {run, geometry.scratch_bytes()};
}

}  // namespace

std::vector<Op> PoolingOps() {
  return {
      // Also gives the first tap that holds each maximum, which alone takes the gradient.
      {.name = "max_pool",
       .attributes = WindowAttributes(),
       .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
         FL_ASSIGN_OR_RETURN(const Shape shape, WindowedShape(call.attributes, call.inputs[0]));
         return Types{{DType::kFloat32, shape}, {DType::kInt32, shape}};
       },
       .gradient =
           [](const Backprop& step) {
             return PoolGradient(step, "spread_pool", {step.outputs[1]});
           },
       .lower = LowerMaxPool},
      {.name = "sum_pool",
       .inputs = kAnyInputs,
       .attributes = WindowAttributes(),
       .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
         FL_ASSIGN_OR_RETURN(const Shape shape, WindowedShape(call.attributes, call.inputs[0]));
         FL_RETURN_IF_ERROR(CheckChoices(call, shape));
         return Types{{DType::kFloat32, shape}};
       },
       .gradient =
           [](const Backprop& step) { return PoolGradient(step, "spread_pool", ChoicesOf(step)); },
       .lower = LowerSumPool},
      // The adjoint of sum_pool: adds each value to its window in an image of zeros.
      {.name = "spread_pool",
       .inputs = kAnyInputs,
       .attributes = WindowAttributes({{"shape", AttributeKind::kInts}}),
       .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
         const TensorType image{DType::kFloat32, call.ints("shape")};
         FL_ASSIGN_OR_RETURN(const Shape shape, WindowedShape(call.attributes, image));
         FL_REQUIRE((call.inputs[0] == TensorType{DType::kFloat32, shape}), "pooling ",
                    image.Text(), " does not give ", call.inputs[0].Text());
         FL_RETURN_IF_ERROR(CheckChoices(call, shape));
         return Types{image};
       },
       .gradient =
           [](const Backprop& step) { return PoolGradient(step, "sum_pool", ChoicesOf(step)); },
       .lower = LowerSpread},
  };
}

}  // namespace fedlane
