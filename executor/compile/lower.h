#ifndef FEDLANE_EXECUTOR_COMPILE_LOWER_H_
#define FEDLANE_EXECUTOR_COMPILE_LOWER_H_

#include "absl/status/statusor.h"
#include "executor/compile/fusion.h"
#include "executor/graph/op.h"

namespace fedlane {

// The kernel of a group that is neither a constant nor a view. Its operands are the group's.
absl::StatusOr<Kernel> LowerGroup(const Graph& graph, const Group& group,
                                  const cpu::Kernels& kernels);

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_COMPILE_LOWER_H_
