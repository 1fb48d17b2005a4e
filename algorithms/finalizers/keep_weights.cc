// Leaves the model as it is.
#include "algorithms/parts.h"
#include "executor/status_macros.h"

namespace fedlane {

absl::StatusOr<Weights> KeepWeights(PartContext& context, const Weights& global,
                                    const Values& /*deltas*/) {
  FL_RETURN_IF_ERROR(CheckPart(context.spec()));
  return global;
}

}  // namespace fedlane
