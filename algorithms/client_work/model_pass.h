#ifndef FEDLANE_ALGORITHMS_CLIENT_WORK_MODEL_PASS_H_
#define FEDLANE_ALGORITHMS_CLIENT_WORK_MODEL_PASS_H_

#include <functional>

#include "algorithms/parts.h"

namespace fedlane {

// What a pass over a client's batches changes, besides the model's own non-trainable weights.
struct Learner {
  // First values, and values that stay, such as an optimizer's slots and hyperparameters.
  Values carry;
  Values reads;
  // Replaces `carry` and `trainable` after a batch. Without it the trainable weights stay put.
  std::function<void(Value objective, const Values& reads, Values& carry, Values& trainable)> learn;
};

// At the client, after its last batch.
struct PassResult {
  Weights weights;
  // float32
  Value examples;
};

// Runs the model on each of the client's batches, tallies its metrics, and leaves the client out if
// an objective was not finite.
PassResult RunModelPass(PartContext& context, const Weights& start, Learner learner = {});

}  // namespace fedlane

#endif  // FEDLANE_ALGORITHMS_CLIENT_WORK_MODEL_PASS_H_
