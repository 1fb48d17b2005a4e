// Keeps a loop's carried tensors in the order of axes in which its body reads them. A weight that
// its framework stores another way is then transposed once for each client, not in every step.
#ifndef FEDLANE_EXECUTOR_COMPILE_CARRY_LAYOUT_H_
#define FEDLANE_EXECUTOR_COMPILE_CARRY_LAYOUT_H_

#include <vector>

#include "absl/status/statusor.h"
#include "executor/graph/graph.h"

namespace fedlane {

// For each carried value, the permutation with which it is stored, or an empty one. Its type stays
// the same: only the order of its elements changes.
using CarryLayout = std::vector<Ints>;

// For a simplified body. Empty if everything is best left as it is.
CarryLayout ChooseCarryLayout(const Graph& body, int carried);

// A body that computes the same bits on values that are stored so.
absl::StatusOr<Graph> ApplyCarryLayout(const Graph& body, const CarryLayout& layout);

// The graphs that bring the carried values into that layout, and back.
absl::StatusOr<Graph> EnterCarryLayout(const Types& carry, const CarryLayout& layout);
absl::StatusOr<Graph> LeaveCarryLayout(const Types& carry, const CarryLayout& layout);

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_COMPILE_CARRY_LAYOUT_H_
