#ifndef FEDLANE_EXECUTOR_GRAPH_AUTODIFF_H_
#define FEDLANE_EXECUTOR_GRAPH_AUTODIFF_H_

#include "absl/types/span.h"
#include "executor/graph/builder.h"

namespace fedlane {

// Reverse mode. Given a gradient for each of `outputs` (or none), adds the nodes that compute one
// for each of `sources`; it is none where no output depends on the source. They are ordinary nodes,
// so they can be differentiated again. Nothing is added for what does not depend on a source.
Values Backpropagate(GraphBuilder& builder, absl::Span<const Value> outputs,
                     absl::Span<const Value> gradients, absl::Span<const Value> sources);

// The gradient of a float32 scalar for each of `sources`, with zeros in place of none.
Values Gradients(Value objective, absl::Span<const Value> sources);

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_GRAPH_AUTODIFF_H_
