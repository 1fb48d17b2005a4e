// Assembles a learning algorithm's Round from its four parts.
//
// The round's inputs and outputs are named by paths, where a number is a position in a list:
//
//   trainable/0, non_trainable/0   the model's weights
//   metric_state/0                 what each client's metric state starts from (input only)
//   distributor/..., client_work/..., aggregator/..., finalizer/...   each part's state
//   metrics/aggregator/..., metrics/finalizer/...                     measurements (output only)
//
// What a round cannot change is not among its outputs. Its tallies are `tallies/0`,
// `metric_state/0`, `num_examples` and `num_batches`.
#ifndef FEDLANE_ALGORITHMS_LEARNING_PROGRAM_H_
#define FEDLANE_ALGORITHMS_LEARNING_PROGRAM_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "executor/graph/attributes.h"
#include "executor/graph/graph.h"
#include "executor/round/round.h"

namespace fedlane {

// What every step of a model has in common, whatever the shape of its batch. A step is a Graph:
//
//   inputs:  trainable..., non_trainable..., metric_state..., the random key, the batch...
//   outputs: the objective, the updated non_trainable..., metric_state..., tallies...
struct ModelSignature {
  Types trainable;
  Types non_trainable;
  // Positions in `non_trainable` of the weights that a step assigns, ascending.
  std::vector<int> updated;
  Types metric_state;
  Types tallies;
};

struct PartSpec {
  std::string name;
  Attributes options;
  std::vector<PartSpec> children;
};

struct LearningProgram {
  ModelSignature model;
  PartSpec distributor;
  PartSpec client_work;
  PartSpec aggregator;
  PartSpec finalizer;
};

// Both validate `program`.
absl::StatusOr<Round> BuildLearningRound(const LearningProgram& program);
// A round without inputs or clients, whose outputs are the first state of the parts.
absl::StatusOr<Round> BuildInitializeRound(const LearningProgram& program);

// The names that a PartSpec may have, sorted.
std::vector<std::string> PartNames();

}  // namespace fedlane

#endif  // FEDLANE_ALGORITHMS_LEARNING_PROGRAM_H_
