// The four parts of a learning algorithm, and the optimizers inside them. A part is a function that
// adds its formulas to the Round under construction.
#ifndef FEDLANE_ALGORITHMS_PARTS_H_
#define FEDLANE_ALGORITHMS_PARTS_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "algorithms/learning_program.h"
#include "executor/graph/formulas.h"
#include "executor/round/round_builder.h"

namespace fedlane {

// A tensor of a part's state, which starts filled with one value.
struct Variable {
  std::string name;
  TensorType type;
  double initial = 0;
};

// What a part builds with. Its state and measurements are named under `scope`.
class PartContext {
 public:
  PartContext(RoundBuilder& round, const ModelSignature& model, const PartSpec& spec,
              std::string scope, std::vector<Variable>& state)
      : round_(round), model_(model), spec_(spec), scope_(std::move(scope)), state_(state) {}

  RoundBuilder& round() const { return round_; }
  const ModelSignature& model() const { return model_; }
  const PartSpec& spec() const { return spec_; }

  // Declares variables, and returns their values at the prepare stage.
  Values ReadState(const std::vector<Variable>& variables);
  void WriteState(const std::vector<Variable>& variables, const Values& values);
  void Measure(const std::string& name, Value value);

 private:
  RoundBuilder& round_;
  const ModelSignature& model_;
  const PartSpec& spec_;
  std::string scope_;
  std::vector<Variable>& state_;
};

struct Weights {
  Values trainable;
  Values non_trainable;
};

// The start less the end, in float32: the trainable weights, then the updated non-trainable ones.
struct ClientUpdate {
  Values deltas;
  // The client's share in a weighted mean.
  Value weight;
};

struct Optimizer {
  // Scalars, which the server keeps even for a client's optimizer.
  std::vector<Variable> hyperparameters;
  // What the steps change.
  std::vector<Variable> slots;
  // Replaces `slots` and `weights` with their next values.
  std::function<void(const Values& hyperparameters, const Values& gradients, Values& slots,
                     Values& weights)>
      step;
};

// Returns the weights that clients start from.
using Distributor = absl::StatusOr<Weights>(PartContext&, const Weights& global);
using ClientWork = absl::StatusOr<ClientUpdate>(PartContext&, const Weights& start);
// Returns the deltas at the update stage.
using Aggregator = absl::StatusOr<Values>(PartContext&, const ClientUpdate&);
// Returns the next weights; one that is still the prepare stage's own is unchanged.
using Finalizer = absl::StatusOr<Weights>(PartContext&, const Weights& global,
                                          const Values& deltas);
using OptimizerMaker = absl::StatusOr<Optimizer>(const PartSpec&, const Types& weights);

Distributor Broadcast;
ClientWork ModelDeltaWork;
ClientWork EvaluationWork;
Aggregator WeightedMean;
Aggregator UnweightedMean;
Finalizer ApplyOptimizer;
Finalizer KeepWeights;
OptimizerMaker MakeSgdm;
OptimizerMaker MakeAdam;
OptimizerMaker MakeTraced;

// Fails unless the part has exactly these options, and this many children.
absl::Status CheckPart(const PartSpec& spec, absl::Span<const AttributeSpec> options = {},
                       size_t children = 0);

// The optimizer that `spec` names, for the given weights.
absl::StatusOr<Optimizer> MakeOptimizer(const PartSpec& spec, const Types& weights);
// Checks that the options are exactly these real numbers.
absl::StatusOr<std::vector<Variable>> ReadHyperparameters(const PartSpec& spec,
                                                          const std::vector<std::string>& names);
// "name/0", "name/1" and so on: one variable in the shape of each weight.
std::vector<Variable> VariablesLike(const std::string& name, const Types& weights);

}  // namespace fedlane

#endif  // FEDLANE_ALGORITHMS_PARTS_H_
