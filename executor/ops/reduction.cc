#include <algorithm>
#include <cstring>

#include "executor/graph/formulas.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"

namespace fedlane {
namespace {

using cpu::ReduceOp;

absl::StatusOr<Types> InferReduction(const OpCall& call) {
  TensorType result = call.inputs[0];
  FL_RETURN_IF_ERROR(CheckDType(result, {DType::kFloat32, DType::kInt32}));
  const Ints& axes = call.ints("axes");
  for (size_t i = axes.size(); i-- > 0;) {
    FL_RETURN_IF_ERROR(CheckAxis(call.inputs[0], axes[i]));
    FL_REQUIRE(i == 0 || axes[i - 1] < axes[i], "the axes ", ShapeText(axes), " must ascend");
    result.shape.erase(result.shape.begin() + axes[i]);
  }
  return Types{result};
}

// One pass for each run of neighbouring axes, from the first.
std::vector<AxisSplit> ReductionPasses(Shape shape, const Ints& axes) {
  if (axes.empty()) return {{1, 1, ElementCount(shape)}};
  std::vector<AxisSplit> passes;
  for (size_t first = 0, end = 1; first < axes.size(); first = end++) {
    while (end < axes.size() && axes[end] == axes[end - 1] + 1) ++end;
    const int64_t count = axes[end - 1] - axes[first] + 1;
    passes.push_back(SplitAt(shape, axes[first], count));
    std::fill_n(shape.begin() + axes[first], count, 1);
  }
  return passes;
}

Kernel LowerReduction(const OpCall& call, cpu::ReduceKernel reduce) {
  const std::vector<AxisSplit> passes = ReductionPasses(call.inputs[0].shape, call.ints("axes"));
  const auto bytes = [](const AxisSplit& pass) {
    return AlignUp(pass.outer * pass.inner * kElementBytes);
  };
  int64_t scratch_bytes = 0;
  for (size_t i = 0; i + 1 < passes.size(); ++i) scratch_bytes += bytes(passes[i]);
  return SimpleKernel(
      [=](const Operands& operands) {
        const void* in = operands.inputs[0];
        std::byte* scratch = operands.scratch;
        for (const AxisSplit& pass : passes) {
          void* out = &pass == &passes.back() ? operands.outputs[0] : scratch;
          reduce(in, pass.outer, pass.extent, pass.inner, out);
          in = out;
          if (out == scratch) scratch += bytes(pass);
        }
      },
      scratch_bytes);
}

// `reduced` with the reduced axes put back, of size one.
Value KeepAxes(const Backprop& step, Value reduced) {
  Shape shape = step.inputs[0].shape();
  for (const int64_t axis : step.ints("axes")) shape[axis] = 1;
  return Reshape(reduced, shape);
}

Values SumGradient(const Backprop& step) {
  return {BroadcastTo(KeepAxes(step, step.gradients[0]), step.inputs[0].shape())};
}

// Ties share the gradient equally.
Values ExtremeGradient(const Backprop& step) {
  const Value chosen = Equal(step.inputs[0], KeepAxes(step, step.outputs[0]));
  const Value ties = ReduceSum(Cast(chosen, DType::kFloat32), step.ints("axes"));
  return {Mask(chosen, KeepAxes(step, step.gradients[0] / ties))};
}

Op Reduction(std::string_view name, ReduceOp floats, ReduceOp ints,
             Values (*gradient)(const Backprop&)) {
  return {.name = name,
          .attributes = {{"axes", AttributeKind::kInts}},
          .infer = InferReduction,
          .gradient = gradient,
          .lower = [=](const OpCall& call, const cpu::Kernels& kernels) {
            const ReduceOp op = call.inputs[0].dtype == DType::kFloat32 ? floats : ints;
            return LowerReduction(call, kernels.reduce[static_cast<int>(op)]);
          }};
}

Kernel LowerCumsum(const OpCall& call, const cpu::Kernels& kernels) {
  const AxisSplit split = SplitAt(call.inputs[0].shape, call.integer("axis"));
  const bool reverse = call.integer("reverse") != 0;
  const bool floats = call.inputs[0].dtype == DType::kFloat32;
  const auto add = kernels.map[static_cast<int>(floats ? cpu::MapOp::kAdd : cpu::MapOp::kAddInt)];
  return SimpleKernel([=](const Operands& operands) {
    const int64_t step = reverse ? -split.inner : split.inner;
    for (int64_t row = 0; row < split.outer && split.extent > 0; ++row) {
      const int64_t first = (row * split.extent + (reverse ? split.extent - 1 : 0)) * split.inner;
      const float* in = operands.in<float>(0) + first;
      float* out = operands.out<float>(0) + first;
      std::memcpy(out, in, split.inner * kElementBytes);
      for (int64_t i = 1; i < split.extent; ++i) {
        const cpu::MapOperand terms[] = {{out + (i - 1) * step, false}, {in + i * step, false}};
        add(terms, out + i * step, split.inner);
      }
    }
  });
}

Op CumsumOp() {
  return {.name = "cumsum",
          .attributes = {{"axis", AttributeKind::kInteger}, {"reverse", AttributeKind::kInteger}},
          .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
            FL_RETURN_IF_ERROR(CheckDType(call.inputs[0], {DType::kFloat32, DType::kInt32}));
            FL_RETURN_IF_ERROR(CheckAxis(call.inputs[0], call.integer("axis")));
            return call.inputs;
          },
          .gradient =
              [](const Backprop& step) {
                Attributes attributes = step.attributes;
                attributes["reverse"] = int64_t{step.integer("reverse") == 0};
                return Values{Apply("cumsum", step.gradients, attributes)};
              },
          .lower = LowerCumsum};
}

}  // namespace

std::vector<Op> ReductionOps() {
  return {Reduction("reduce_sum", ReduceOp::kSum, ReduceOp::kSumInt, SumGradient),
          Reduction("reduce_max", ReduceOp::kMax, ReduceOp::kMaxInt, ExtremeGradient),
          Reduction("reduce_min", ReduceOp::kMin, ReduceOp::kMinInt, ExtremeGradient), CumsumOp()};
}

}  // namespace fedlane
