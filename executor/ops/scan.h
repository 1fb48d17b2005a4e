// The one structured loop.
#ifndef FEDLANE_EXECUTOR_OPS_SCAN_H_
#define FEDLANE_EXECUTOR_OPS_SCAN_H_

#include <cstdint>
#include <memory>

#include "executor/graph/op.h"

namespace fedlane {

// A scan's inputs are the carried values, the scanned ones (with `length` slices along their first
// axis), and the invariants. The body takes the same, with one slice of each scanned value, and
// returns the next carried values and then any others. The scan returns the last carried values,
// and the others stacked in the order of the slices, even if it runs in reverse.
struct Scan {
  static Scan From(const Attributes& attributes);
  Attributes ToAttributes() const;

  std::shared_ptr<const Graph> body;
  int64_t carried = 0;
  int64_t scanned = 0;
  int64_t length = 0;
  bool reverse = false;
};

// The op that runs a scan as it stands. Its body has no work that could be done outside the loop.
const Op& LoopOp();

// Adds a valid scan: first whatever does not depend on the iteration, then the loop.
Values AddScan(GraphBuilder& builder, const Scan& scan, absl::Span<const Value> inputs);

Values LoopGradient(const Backprop& step);

// Whether a node is so cheap that each graph that needs it has its own copy.
bool IsFill(const Node& node);

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_OPS_SCAN_H_
