// Ops that move elements to places known from the shapes alone.
#include <algorithm>
#include <cstring>

#include "executor/graph/formulas.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"
#include "executor/ops/strided_copy.h"

namespace fedlane {
namespace {

Kernel CopyKernel(StridedCopy copy) {
  return SimpleKernel([copy = std::move(copy)](const Operands& operands) {
    copy.Run(operands.inputs[0], operands.outputs[0]);
  });
}

Value SimplifyReshape(absl::Span<const Value> inputs, const Attributes& attributes) {
  const Value x = inputs[0];
  const Shape& shape = Get<Ints>(attributes, "shape");
  if (x.shape() == shape) return x;
  if (ProducedBy(x, "reshape") != nullptr) return Reshape(OperandOf(x), shape);
  if (ProducedBy(x, "broadcast_to") != nullptr && OperandOf(x).type().elements() == 1) {
    return BroadcastTo(Reshape(OperandOf(x), {}), shape);
  }
  return {};
}

Op ReshapeOp() {
  return {.name = "reshape",
          .attributes = {{"shape", AttributeKind::kInts}},
          .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
            const TensorType result{call.inputs[0].dtype, call.ints("shape")};
            FL_RETURN_IF_ERROR(result.Validate());
            FL_REQUIRE(result.elements() == call.inputs[0].elements(), "cannot turn ",
                       call.inputs[0].Text(), " into ", result.Text());
            return Types{result};
          },
          .gradient =
              [](const Backprop& step) {
                return Values{Reshape(step.gradients[0], step.inputs[0].shape())};
              },
          .simplify = SimplifyReshape,
          .is_view = true};
}

Value SimplifyTranspose(absl::Span<const Value> inputs, const Attributes& attributes) {
  const Value x = inputs[0];
  const Shape shape = x.shape();
  const Ints& permutation = Get<Ints>(attributes, "permutation");
  if (const Node* inner = ProducedBy(x, "transpose")) {
    return Transpose(OperandOf(x),
                     Permute(Get<Ints>(inner->attributes, "permutation"), permutation));
  }
  Ints moved = permutation;
  std::erase_if(moved, [&](int64_t axis) { return shape[axis] == 1; });
  if (std::is_sorted(moved.begin(), moved.end())) return Reshape(x, Permute(shape, permutation));

  // (ab)' = b'a', which has the same chains of products.
  if (const Node* product = ProducedBy(x, "matmul"); product && SwapsLastAxes(permutation)) {
    return Matmul(OperandOf(x, 1), OperandOf(x, 0),
                  Get<int64_t>(product->attributes, "transpose_b") == 0,
                  Get<int64_t>(product->attributes, "transpose_a") == 0);
  }
  return {};
}

Op TransposeOp() {
  return {
      .name = "transpose",
      .attributes = {{"permutation", AttributeKind::kInts}},
      .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
        const TensorType& x = call.inputs[0];
        Ints sorted = call.ints("permutation");
        std::sort(sorted.begin(), sorted.end());
        FL_REQUIRE(sorted == Iota(x.rank()), ShapeText(call.ints("permutation")),
                   " is no permutation of the axes of ", x.Text());
        return Types{{x.dtype, Permute(x.shape, call.ints("permutation"))}};
      },
      .gradient =
          [](const Backprop& step) {
            return Values{Transpose(step.gradients[0], Inverse(step.ints("permutation")))};
          },
      .simplify = SimplifyTranspose,
      .lower =
          [](const OpCall& call, const cpu::Kernels& kernels) {
            const Shape& shape = call.outputs[0].shape;
            const Ints strides = RowMajor(call.inputs[0].shape).strides;
            return CopyKernel(StridedCopy(shape, {0, Permute(strides, call.ints("permutation"))},
                                          RowMajor(shape), kernels));
          }};
}

// Checks that `part`, placed by the call's starts and steps, lies within `whole`.
absl::Status CheckWindow(const OpCall& call, const TensorType& part, const TensorType& whole) {
  FL_RETURN_IF_ERROR(part.Validate());
  FL_RETURN_IF_ERROR(whole.Validate());
  const Ints& starts = call.ints("starts");
  const Ints& steps = call.ints("steps");
  bool fits = part.rank() == whole.rank() && std::ssize(starts) == whole.rank() &&
              std::ssize(steps) == whole.rank();
  for (int64_t axis = 0; fits && axis < whole.rank(); ++axis) {
    const int64_t size = part.shape[axis];
    const auto inside = [&](int64_t index) { return index >= 0 && index < whole.shape[axis]; };
    const auto sane = [](int64_t n) { return n >= -kMaxElements && n <= kMaxElements; };
    fits = steps[axis] != 0 && sane(steps[axis]) && sane(starts[axis]) &&
           (size == 0 || (inside(starts[axis]) && inside(starts[axis] + (size - 1) * steps[axis])));
  }
  FL_REQUIRE(fits, part.Text(), " from ", ShapeText(starts), " in steps of ", ShapeText(steps),
             " does not lie within ", whole.Text());
  return absl::OkStatus();
}

Placement Window(const OpCall& call, const Shape& part, const Shape& whole) {
  Placement window = RowMajor(whole);
  for (size_t axis = 0; axis < whole.size() && ElementCount(part) > 0; ++axis) {
    window.offset += call.ints("starts")[axis] * window.strides[axis];
    window.strides[axis] *= call.ints("steps")[axis];
  }
  return window;
}

// The gradient of slice is unslice on the same window, and the reverse.
Values ApplyAdjoint(const Backprop& step, std::string_view op, const char* shape_name) {
  return {Apply(op, step.gradients,
                {{"starts", step.ints("starts")},
                 {"steps", step.ints("steps")},
                 {shape_name, step.inputs[0].shape()}})};
}

Op SliceOp() {
  return {.name = "slice",
          .attributes = {{"starts", AttributeKind::kInts},
                         {"steps", AttributeKind::kInts},
                         {"sizes", AttributeKind::kInts}},
          .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
            const TensorType part{call.inputs[0].dtype, call.ints("sizes")};
            FL_RETURN_IF_ERROR(CheckWindow(call, part, call.inputs[0]));
            return Types{part};
          },
          .gradient = [](const Backprop& step) { return ApplyAdjoint(step, "unslice", "shape"); },
          .lower =
              [](const OpCall& call, const cpu::Kernels& kernels) {
                const Shape& part = call.outputs[0].shape;
                return CopyKernel(StridedCopy(part, Window(call, part, call.inputs[0].shape),
                                              RowMajor(part), kernels));
              }};
}

// Places its input in a window of zeros.
Op UnsliceOp() {
  return {
      .name = "unslice",
      .attributes = {{"starts", AttributeKind::kInts},
                     {"steps", AttributeKind::kInts},
                     {"shape", AttributeKind::kInts}},
      .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
        const TensorType whole{call.inputs[0].dtype, call.ints("shape")};
        FL_RETURN_IF_ERROR(CheckWindow(call, call.inputs[0], whole));
        return Types{whole};
      },
      .gradient = [](const Backprop& step) { return ApplyAdjoint(step, "slice", "sizes"); },
      .lower =
          [](const OpCall& call, const cpu::Kernels& kernels) {
            const Shape& part = call.inputs[0].shape;
            const StridedCopy copy(part, RowMajor(part), Window(call, part, call.outputs[0].shape),
                                   kernels);
            return SimpleKernel([copy, bytes = call.outputs[0].bytes()](const Operands& operands) {
              std::memset(operands.outputs[0], 0, bytes);
              copy.Run(operands.inputs[0], operands.outputs[0]);
            });
          }};
}

absl::StatusOr<Types> InferConcatenate(const OpCall& call) {
  const int64_t axis = call.integer("axis");
  TensorType result = call.inputs[0];
  FL_RETURN_IF_ERROR(CheckAxis(result, axis));
  int64_t total = 0;
  for (const TensorType& input : call.inputs) {
    FL_RETURN_IF_ERROR(CheckAxis(input, axis));
    result.shape[axis] = input.shape[axis];
    FL_REQUIRE(input == result, "cannot join ", TypesText(call.inputs), " along axis ", axis);
    total += input.shape[axis];
  }
  result.shape[axis] = total;
  return Types{result};
}

Op ConcatenateOp() {
  return {.name = "concatenate",
          .inputs = kAnyInputs,
          .attributes = {{"axis", AttributeKind::kInteger}},
          .infer = InferConcatenate,
          .gradient =
              [](const Backprop& step) {
                const int64_t axis = step.integer("axis");
                Values parts;
                int64_t start = 0;
                for (const Value input : step.inputs) {
                  parts.push_back(SliceAxis(step.gradients[0], axis, start, input.shape()[axis]));
                  start += input.shape()[axis];
                }
                return parts;
              },
          .lower =
              [](const OpCall& call, const cpu::Kernels& kernels) {
                const int64_t axis = call.integer("axis");
                Placement to = RowMajor(call.outputs[0].shape);
                std::vector<StridedCopy> copies;
                for (const TensorType& input : call.inputs) {
                  copies.emplace_back(input.shape, RowMajor(input.shape), to, kernels);
                  to.offset += input.shape[axis] * to.strides[axis];
                }
                return SimpleKernel([copies](const Operands& operands) {
                  for (size_t i = 0; i < copies.size(); ++i) {
                    copies[i].Run(operands.inputs[i], operands.outputs[0]);
                  }
                });
              }};
}

}  // namespace

std::vector<Op> LayoutOps() {
  return {ReshapeOp(), TransposeOp(), SliceOp(), UnsliceOp(), ConcatenateOp()};
}

}  // namespace fedlane
