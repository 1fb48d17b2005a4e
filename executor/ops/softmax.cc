// Softmax and its relatives, along the last axis.
#include "executor/graph/formulas.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"

namespace fedlane {
namespace {

// The sum of each row, as a column.
Value RowSums(Value x) {
  Shape shape = x.shape();
  if (shape.empty()) return x;
  shape.back() = 1;
  return SumToShape(x, shape);
}

Value SoftmaxGradient(Value g, Value y) { return y * (g - RowSums(g * y)); }
Value LogSoftmaxGradient(Value g, Value y) { return g - Apply("exp", {y}) * RowSums(g); }

Op RowOp(std::string_view name, cpu::RowKernel cpu::Kernels::* member,
         Value (*back)(Value g, Value y)) {
  return {
      .name = name,
      .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
        FL_RETURN_IF_ERROR(CheckDType(call.inputs[0], {DType::kFloat32}));
        FL_RETURN_IF_ERROR(CheckAxis(call.inputs[0], 0));
        return call.inputs;
      },
      .gradient =
          [back](const Backprop& step) { return Values{back(step.gradients[0], step.outputs[0])}; },
      .lower =
          [member](const OpCall& call, const cpu::Kernels& kernels) {
            const AxisSplit split = SplitAt(call.inputs[0].shape, call.inputs[0].rank() - 1);
            Kernel kernel = SimpleKernel([split, run = kernels.*member](const Operands& operands) {
              run(operands.in<float>(0), split.outer, split.extent, operands.out<float>(0));
            });
            kernel.in_place = {{0, 0}};
            return kernel;
          }};
}

Values CrossEntropyGradient(const Backprop& step) {
  const Value logits = step.inputs[0];
  Value sum;
  if (step.gradients[0]) sum = Reshape(step.gradients[0], {logits.shape()[0], 1}) * step.outputs[1];
  if (step.gradients[1]) {
    const Value second_order = SoftmaxGradient(step.gradients[1], Apply("softmax", {logits}));
    sum = sum ? sum + second_order : second_order;
  }
  return {sum};
}

Kernel LowerCrossEntropy(const OpCall& call, const cpu::Kernels& kernels) {
  return {.run = [&kernels, rows = call.inputs[0].shape[0],
                  classes = call.inputs[0].shape[1]](const Operands& operands) {
    const auto* labels = operands.in<int32_t>(1);
    for (int64_t i = 0; i < rows; ++i) {
      if (labels[i] < 0 || labels[i] >= classes) return BadIndexError("label", labels[i], classes);
    }
    kernels.softmax_cross_entropy(operands.in<float>(0), labels, rows, classes,
                                  operands.out<float>(0), operands.out<float>(1));
    return absl::OkStatus();
  }};
}

// (logits[n, c], labels[n]) -> (loss[n], its gradient[n, c])
Op CrossEntropyOp() {
  return {.name = "softmax_cross_entropy",
          .inputs = 2,
          .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
            const TensorType& logits = call.inputs[0];
            FL_REQUIRE((logits.dtype == DType::kFloat32 && logits.rank() == 2 &&
                        call.inputs[1] == TensorType{DType::kInt32, {logits.shape[0]}}),
                       "cannot take ", TypesText(call.inputs));
            return Types{{DType::kFloat32, call.inputs[1].shape}, logits};
          },
          .gradient = CrossEntropyGradient,
          .lower = LowerCrossEntropy};
}

}  // namespace

std::vector<Op> SoftmaxOps() {
  return {RowOp("softmax", &cpu::Kernels::softmax, SoftmaxGradient),
          RowOp("log_softmax", &cpu::Kernels::log_softmax, LogSoftmaxGradient), CrossEntropyOp()};
}

}  // namespace fedlane
