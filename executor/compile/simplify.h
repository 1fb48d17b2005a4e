#ifndef FEDLANE_EXECUTOR_COMPILE_SIMPLIFY_H_
#define FEDLANE_EXECUTOR_COMPILE_SIMPLIFY_H_

#include "absl/status/statusor.h"
#include "executor/graph/graph.h"

namespace fedlane {

// Drops the nodes that no output depends on.
Graph Prune(Graph graph);

// Applies each op's own rule, computes equal nodes once, and moves broadcasts behind the
// element-wise ops that read them. The result computes the same bits, but may not be
// differentiated: stop_gradient is gone from it.
absl::StatusOr<Graph> Simplify(const Graph& graph);

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_COMPILE_SIMPLIFY_H_
