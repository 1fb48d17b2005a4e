// Convolution of images [batch, spatial..., channels] with a kernel [window..., channels / groups,
// filters], without flipping it.
//
// The image x, the kernel w and the result y are tied by one trilinear form. Each of the three ops
// takes two of them, in that order, and gives the third, so their gradients are each other.
#include <cstring>

#include "executor/graph/formulas.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"
#include "executor/ops/window_geometry.h"

namespace fedlane {
namespace {

enum Role { kImage, kKernel, kResult };
constexpr std::string_view kOpThatGives[] = {"conv_transpose", "conv_kernel_gradient", "conv"};

// A block's patches fit the second-level cache, yet have enough rows to repay packing the kernel.
// These follow from the shapes alone, because the kernel's gradient is summed block by block.
constexpr int64_t kPatchElements = 48 << 10;
constexpr int64_t kMinBlockPixels = 144;
constexpr int64_t kMaxBlockPixels = 1152;

// The types of x, w and y.
absl::StatusOr<Types> InferAll(const OpCall& call, Role given_by_op) {
  Types types = call.inputs;
  types.insert(types.begin() + given_by_op, {DType::kFloat32, {}});
  if (given_by_op == kImage) types[kImage].shape = call.ints("shape");
  const TensorType& image = types[kImage];
  FL_ASSIGN_OR_RETURN(Shape result, WindowedShape(call.attributes, image));

  const Shape& known = types[given_by_op == kKernel ? kResult : kKernel].shape;
  const int64_t filters = known.empty() ? 0 : known.back();
  const int64_t groups = call.integer("groups");
  FL_REQUIRE(
      groups > 0 && groups <= filters && filters % groups == 0 && image.shape.back() % groups == 0,
      "cannot split ", image.shape.back(), " channels and ", filters, " filters into ", groups,
      " groups");
  result.back() = filters;
  const Types expected = {
      image,
      {DType::kFloat32,
       Join<int64_t>({call.ints("window"), {image.shape.back() / groups, filters}})},
      {DType::kFloat32, result}};
  types[given_by_op] = expected[given_by_op];
  FL_REQUIRE(types == expected, "the image, kernel and result should be ", TypesText(expected),
             ", not ", TypesText(types));
  return types;
}

Values Gradient(const Backprop& step, Role given_by_op) {
  Values three = step.inputs;
  three.insert(three.begin() + given_by_op, step.gradients[0]);
  Values gradients;
  for (const Role role : {kImage, kKernel, kResult}) {
    if (role == given_by_op) continue;
    Attributes attributes = step.attributes;
    attributes.erase("shape");
    if (role == kImage) attributes["shape"] = three[kImage].shape();
    Values others = three;
    others.erase(others.begin() + role);
    gradients.push_back(Apply(kOpThatGives[role], others, attributes));
  }
  return gradients;
}

// Copies each block of windows into a matrix of patches, and multiplies that. A depthwise
// convolution has no product to gain from, and runs across its channels instead.
class Convolution {
 public:
  Convolution(const Attributes& attributes, const Types& types, const cpu::Kernels& kernels)
      : kernels_(kernels),
        groups_(Get<int64_t>(attributes, "groups")),
        filters_(types[kKernel].shape.back()),
        group_filters_(filters_ / groups_),
        group_channels_(types[kImage].shape.back() / groups_),
        depth_(types[kKernel].elements() / filters_),
        depthwise_(group_channels_ == 1 && group_filters_ == 1 && groups_ > 1),
        geometry_(attributes, types[kImage].shape,
                  std::clamp(kPatchElements / std::max<int64_t>(depth_, 1) / 12 * 12,
                             kMinBlockPixels, kMaxBlockPixels),
                  kernels),
        matmul_at_(geometry_.scratch_bytes() +
                   AlignUp(geometry_.block_pixels() * depth_ * kElementBytes)) {}

  int64_t scratch_bytes() const {
    return depthwise_ ? geometry_.scratch_bytes() : matmul_at_ + kernels_.matmul_scratch_bytes;
  }

  absl::Status Forward(const Operands& operands) const {
    const float* x = geometry_.Padded(operands, operands.in<float>(0), 0);
    const float* w = operands.in<float>(1);
    return ForEachPart(operands, [&](const Part& part) {
      float* y = operands.out<float>(0) + part.result;
      if (depthwise_) return kernels_.window_sum(part.windows, {.weights = w}, x, y);
      kernels_.copy_patches(part.windows, x + part.channel, part.patches);
      kernels_.matmul({.m = part.windows.count,
                       .n = group_filters_,
                       .k = depth_,
                       .a = {part.patches, depth_, 1},
                       .b = {w + part.filter, filters_, 1},
                       .c = y,
                       .c_row_stride = filters_,
                       .scratch = operands.scratch + matmul_at_});
    });
  }

  absl::Status Transposed(const Operands& operands) const {
    float* x = geometry_.PaddedZeros(operands, operands.out<float>(0));
    const float* w = operands.in<float>(0);
    absl::Status status = ForEachPart(operands, [&](const Part& part) {
      const float* y = operands.in<float>(1) + part.result;
      if (depthwise_) return kernels_.window_spread(part.windows, {.weights = w}, y, x);
      kernels_.matmul({.m = part.windows.count,
                       .n = depth_,
                       .k = group_filters_,
                       .a = {y, filters_, 1},
                       .b = {w + part.filter, 1, filters_},
                       .c = part.patches,
                       .c_row_stride = depth_,
                       .scratch = operands.scratch + matmul_at_});
      kernels_.add_patches(part.windows, part.patches, x + part.channel);
    });
    geometry_.Crop(x, operands.out<float>(0));
    return status;
  }

  absl::Status KernelGradient(const Operands& operands) const {
    const float* x = geometry_.Padded(operands, operands.in<float>(0), 0);
    float* w = operands.out<float>(0);
    std::memset(w, 0, depth_ * filters_ * kElementBytes);
    return ForEachPart(operands, [&](const Part& part) {
      const float* y = operands.in<float>(1) + part.result;
      if (depthwise_) return kernels_.window_correlate(part.windows, x, y, w);
      kernels_.copy_patches(part.windows, x + part.channel, part.patches);
      kernels_.matmul({.m = depth_,
                       .n = group_filters_,
                       .k = part.windows.count,
                       .a = {part.patches, 1, depth_},
                       .b = {y, filters_, 1},
                       .c = w + part.filter,
                       .c_row_stride = filters_,
                       .addend = w + part.filter,
                       .scale = 1,
                       .scratch = operands.scratch + matmul_at_});
    });
  }

 private:
  // One group's share of a block of windows; or, if depthwise, the whole block.
  struct Part {
    cpu::Windows windows;
    // Where it starts in x, w and y.
    int64_t channel, filter, result;
    float* patches;
  };

  template <typename Visit>
  absl::Status ForEachPart(const Operands& operands, Visit visit) const {
    auto* patches = reinterpret_cast<float*>(operands.scratch + geometry_.scratch_bytes());
    return geometry_.ForEachBlock(operands, [&](cpu::Windows windows, int64_t first) {
      if (!depthwise_) windows.channels = group_channels_;
      for (int64_t group = 0; group < (depthwise_ ? 1 : groups_); ++group) {
        const int64_t filter = group * group_filters_;
        visit(Part{windows, group * group_channels_, filter, first * filters_ + filter, patches});
      }
    });
  }

  const cpu::Kernels& kernels_;
  int64_t groups_, filters_, group_filters_, group_channels_;
  // The length of a patch.
  int64_t depth_;
  bool depthwise_;
  WindowGeometry geometry_;
  int64_t matmul_at_;
};

Op ConvolutionOp(Role role, absl::Status (Convolution::*run)(const Operands&) const) {
  std::vector<AttributeSpec> attributes = {{"groups", AttributeKind::kInteger}};
  // Strides hide how large the image is.
  if (role == kImage) attributes.push_back({"shape", AttributeKind::kInts});
  return {.name = kOpThatGives[role],
          .inputs = 2,
          .attributes = WindowAttributes(attributes),
          .infer = [role](const OpCall& call) -> absl::StatusOr<Types> {
            FL_ASSIGN_OR_RETURN(const Types types, InferAll(call, role));
            return Types{types[role]};
          },
          .gradient = [role](const Backprop& step) { return Gradient(step, role); },
          .lower =
              [role, run](const OpCall& call, const cpu::Kernels& kernels) {
                const Convolution convolution(call.attributes, *InferAll(call, role), kernels);
                return Kernel{std::bind_front(run, convolution), convolution.scratch_bytes()};
              }};
}

}  // namespace

std::vector<Op> ConvolutionOps() {
  return {ConvolutionOp(kResult, &Convolution::Forward),
          ConvolutionOp(kImage, &Convolution::Transposed),
          ConvolutionOp(kKernel, &Convolution::KernelGradient)};
}

}  // namespace fedlane
