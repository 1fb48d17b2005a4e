// Every client starts from the global weights.
#include "algorithms/parts.h"
#include "executor/status_macros.h"

namespace fedlane {

absl::StatusOr<Weights> Broadcast(PartContext& context, const Weights& global) {
  FL_RETURN_IF_ERROR(CheckPart(context.spec()));
  return global;
}

}  // namespace fedlane
