// Tallies the model's metrics on the client's data, and sends no update.
#include "algorithms/client_work/model_pass.h"
#include "executor/status_macros.h"

namespace fedlane {

absl::StatusOr<ClientUpdate> EvaluationWork(PartContext& context, const Weights& start) {
  FL_RETURN_IF_ERROR(CheckPart(context.spec()));
  return ClientUpdate{{}, RunModelPass(context, start).examples};
}

}  // namespace fedlane
