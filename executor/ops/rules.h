// What the rules of several ops share.
#ifndef FEDLANE_EXECUTOR_OPS_RULES_H_
#define FEDLANE_EXECUTOR_OPS_RULES_H_

#include <cstdint>
#include <string_view>
#include <utility>

#include "executor/graph/op.h"
#include "executor/status_macros.h"

namespace fedlane {

// A shape seen as [outer, extent, inner] around a run of its axes.
struct AxisSplit {
  int64_t outer, extent, inner;
};
AxisSplit SplitAt(absl::Span<const int64_t> shape, int64_t axis, int64_t axes = 1);

absl::Status CheckAxis(const TensorType& type, int64_t axis);
absl::Status CheckDType(const TensorType& type, std::initializer_list<DType> allowed);

// Element i of the result is values[permutation[i]].
Ints Permute(const Ints& values, const Ints& permutation);
Ints Inverse(const Ints& permutation);

// Whether `permutation` swaps the last two axes and keeps the rest.
bool SwapsLastAxes(Ints permutation);

// Why `value`, which is called `what`, is no position among `limit`.
absl::Status BadIndexError(const std::string& what, double value, int64_t limit);

// The node that computes `value`, if its op is `op`. Adding a node invalidates it.
const Node* ProducedBy(Value value, std::string_view op);
// The input at `index` of the node that computes `value`.
Value OperandOf(Value value, int index = 0);

// A kernel that cannot fail.
template <typename Function>
Kernel SimpleKernel(Function function, int64_t scratch_bytes = 0) {
  return {.run =
              [function = std::move(function)](const Operands& operands) {
                function(operands);
                return absl::OkStatus();
              },
          .scratch_bytes = scratch_bytes};
}

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_OPS_RULES_H_
