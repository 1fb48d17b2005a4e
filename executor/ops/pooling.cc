// Pooling over the spatial axes of images [batch, spatial..., channels].
#include <limits>

#include "executor/graph/formulas.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"
#include "executor/ops/split.h"
#include "executor/ops/window_geometry.h"

namespace fedlane {
namespace {

constexpr int64_t kBlockElements = 2048;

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

// A chunk of images, and where it starts in them and in their pooled form.
struct PoolChunk {
  const WindowGeometry& geometry;
  Chunk chunk;
  int64_t image_at, pooled_at;

  // Calls visit(windows, where they start in the pooled tensor).
  template <typename Visit>
  absl::Status ForEachBlock(Visit visit) const {
    return geometry.ForEachBlock(chunk, [&](const cpu::Windows& windows, int64_t first) {
      visit(windows, pooled_at + first * windows.channels);
    });
  }
};

// A kernel that calls pool(operands, chunk) for each chunk.
template <typename Pool>
Kernel PoolKernel(const OpCall& call, const Shape& images, const Shape& pooled,
                  const cpu::Kernels& kernels, Pool pool) {
  const int64_t block_pixels =
      std::max<int64_t>(kBlockElements / std::max<int64_t>(images.back(), 1), 1);
  const WindowGeometry geometry(call.attributes, images, block_pixels, kernels);
  const Work work{images[0], ElementCount(pooled) * std::ssize(geometry.taps()) * kElementCost,
                  geometry.scratch_bytes()};
  const auto run = [=, image_size = SplitAt(images, 0).inner,
                    pooled_size = SplitAt(pooled, 0).inner](const Operands& operands) {
    return Split(
        operands.context, work, operands.scratch,
        [&](int64_t begin, int64_t end, std::byte* scratch) {
          for (int64_t first = begin; first < end; first += geometry.chunk_images()) {
            const Chunk chunk{std::min(geometry.chunk_images(), end - first), scratch,
                              operands.context};
            FL_RETURN_IF_ERROR(pool(
                operands, PoolChunk{geometry, chunk, first * image_size, first * pooled_size}));
          }
          return absl::OkStatus();
        });
  };
  return {run, geometry.scratch_bytes()};
}

cpu::TapFactors Factors(const Operands& operands, bool chooses, int64_t at) {
  return {.chosen = chooses ? operands.in<int32_t>(1) + at : nullptr};
}

Kernel LowerMaxPool(const OpCall& call, const cpu::Kernels& kernels) {
  const auto pool = [&kernels](const Operands& operands, const PoolChunk& part) {
    const float* images = part.geometry.Padded(part.chunk, operands.in<float>(0) + part.image_at,
                                               -std::numeric_limits<float>::infinity());
    return part.ForEachBlock([&](const cpu::Windows& windows, int64_t at) {
      kernels.window_max(windows, images, operands.out<float>(0) + at,
                         operands.out<int32_t>(1) + at);
    });
  };
  return PoolKernel(call, call.inputs[0].shape, call.outputs[0].shape, kernels, pool);
}

Kernel LowerSumPool(const OpCall& call, const cpu::Kernels& kernels) {
  const auto pool = [&kernels, chooses = call.inputs.size() > 1](const Operands& operands,
                                                                 const PoolChunk& part) {
    const float* images =
        part.geometry.Padded(part.chunk, operands.in<float>(0) + part.image_at, 0);
    return part.ForEachBlock([&](const cpu::Windows& windows, int64_t at) {
      kernels.window_sum(windows, Factors(operands, chooses, at), images,
                         operands.out<float>(0) + at);
    });
  };
  return PoolKernel(call, call.inputs[0].shape, call.outputs[0].shape, kernels, pool);
}

Kernel LowerSpread(const OpCall& call, const cpu::Kernels& kernels) {
  const auto pool = [&kernels, chooses = call.inputs.size() > 1](const Operands& operands,
                                                                 const PoolChunk& part) {
    float* images = operands.out<float>(0) + part.image_at;
    float* padded = part.geometry.PaddedZeros(part.chunk, images);
    absl::Status status = part.ForEachBlock([&](const cpu::Windows& windows, int64_t at) {
      kernels.window_spread(windows, Factors(operands, chooses, at), operands.in<float>(0) + at,
                            padded);
    });
    part.geometry.Crop(part.chunk, padded, images);
    return status;
  };
  return PoolKernel(call, call.outputs[0].shape, call.inputs[0].shape, kernels, pool);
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
