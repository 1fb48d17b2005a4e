// Ops that give positions by rank. As in NumPy, NaN counts as the largest value.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "executor/ops/families.h"
#include "executor/ops/rules.h"

namespace fedlane {
namespace {

bool Before(int32_t a, int32_t b) { return a < b; }
bool Before(float a, float b) { return std::isnan(b) ? !std::isnan(a) : a < b; }

template <typename T>
Kernel ArgmaxKernel(const OpCall& call) {
  const AxisSplit split = SplitAt(call.inputs[0].shape, call.integer("axis"));
  return SimpleKernel([split](const Operands& operands) {
    for (int64_t row = 0; row < split.outer; ++row) {
      for (int64_t column = 0; column < split.inner; ++column) {
        const T* values = operands.in<T>(0) + row * split.extent * split.inner + column;
        int32_t best = 0;
        for (int32_t i = 1; i < split.extent; ++i) {
          if (Before(values[best * split.inner], values[i * split.inner])) best = i;
        }
        operands.out<int32_t>(0)[row * split.inner + column] = best;
      }
    }
  });
}

template <typename T>
Kernel ArgsortKernel(const OpCall& call) {
  const AxisSplit split = SplitAt(call.inputs[0].shape, call.inputs[0].rank() - 1);
  return {.run = [split](const Operands& operands) {
    for (int64_t row = 0; row < split.outer; ++row) {
      if (operands.context.is_cancelled()) return CancelledStatus();
      const T* values = operands.in<T>(0) + row * split.extent;
      int32_t* order = operands.out<int32_t>(0) + row * split.extent;
      std::iota(order, order + split.extent, 0);
      // Position breaks ties, because std::stable_sort allocates.
      std::sort(order, order + split.extent, [values](int32_t a, int32_t b) {
        return Before(values[a], values[b]) || (!Before(values[b], values[a]) && a < b);
      });
    }
    return absl::OkStatus();
  }};
}

absl::Status CheckOrdered(const TensorType& type, int64_t axis) {
  FL_RETURN_IF_ERROR(CheckDType(type, {DType::kFloat32, DType::kInt32}));
  return CheckAxis(type, axis);
}

}  // namespace

std::vector<Op> OrderingOps() {
  return {
      {.name = "argmax",
       .attributes = {{"axis", AttributeKind::kInteger}},
       .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
         const int64_t axis = call.integer("axis");
         FL_RETURN_IF_ERROR(CheckOrdered(call.inputs[0], axis));
         Shape shape = call.inputs[0].shape;
         FL_REQUIRE(shape[axis] > 0, "axis ", axis, " of ", call.inputs[0].Text(), " is empty");
         shape.erase(shape.begin() + axis);
         return Types{{DType::kInt32, shape}};
       },
       .lower =
           [](const OpCall& call, const cpu::Kernels&) {
             return call.inputs[0].dtype == DType::kFloat32 ? ArgmaxKernel<float>(call)
                                                            : ArgmaxKernel<int32_t>(call);
           }},
      {.name = "argsort",
       .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
         FL_RETURN_IF_ERROR(CheckOrdered(call.inputs[0], 0));
         return Types{{DType::kInt32, call.inputs[0].shape}};
       },
       .lower =
           [](const OpCall& call, const cpu::Kernels&) {
             return call.inputs[0].dtype == DType::kFloat32 ? ArgsortKernel<float>(call)
                                                            : ArgsortKernel<int32_t>(call);
           }},
  };
}

}  // namespace fedlane
