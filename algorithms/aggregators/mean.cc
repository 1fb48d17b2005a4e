// The mean of the clients' updates. Over no clients it is not finite.
#include "algorithms/parts.h"
#include "executor/status_macros.h"

namespace fedlane {

absl::StatusOr<Values> WeightedMean(PartContext& context, const ClientUpdate& update) {
  FL_RETURN_IF_ERROR(CheckPart(context.spec()));
  RoundBuilder& round = context.round();
  const Value total_weight = round.Sum(update.weight);
  Values means;
  for (const Value delta : update.deltas) {
    means.push_back(round.Sum(delta * update.weight) / total_weight);
  }
  return means;
}

absl::StatusOr<Values> UnweightedMean(PartContext& context, const ClientUpdate& update) {
  return WeightedMean(context, {update.deltas, ScalarLike(update.weight, 1)});
}

}  // namespace fedlane
