// The client of Federated Averaging (McMahan et al., "Communication-Efficient Learning of Deep
// Networks from Decentralized Data", 2017): one optimizer step for each batch, from a fresh
// optimizer state. It sends how far the weights moved.
#include "algorithms/client_work/model_pass.h"
#include "executor/graph/autodiff.h"
#include "executor/status_macros.h"

namespace fedlane {
namespace {

// Counters are subtracted as integers, which is exact.
Value Delta(Value start, Value end) {
  const DType dtype = start.dtype() == DType::kFloat32 ? DType::kFloat32 : DType::kInt32;
  return Cast(Cast(start, dtype) - Cast(end, dtype), DType::kFloat32);
}

// A graph that maps the trainable weights to allowed ones after each step, or null.
absl::StatusOr<std::shared_ptr<const Graph>> ReadConstraints(const PartSpec& spec,
                                                             const Types& weights) {
  if (!spec.options.contains("constraints")) return nullptr;
  const auto& graph = Get<std::shared_ptr<const Graph>>(spec.options, "constraints");
  FL_REQUIRE(graph->TypesOf(graph->inputs) == weights && graph->TypesOf(graph->outputs) == weights,
             "the constraints were not traced for the weights ", TypesText(weights));
  return graph;
}

}  // namespace

absl::StatusOr<ClientUpdate> ModelDeltaWork(PartContext& context, const Weights& start) {
  const PartSpec& spec = context.spec();
  std::vector<AttributeSpec> options = {{"weighting", AttributeKind::kText}};
  if (spec.options.contains("constraints"))
    options.push_back({"constraints", AttributeKind::kGraph});
  FL_RETURN_IF_ERROR(CheckPart(spec, options, 1));
  FL_ASSIGN_OR_RETURN(const auto constraints, ReadConstraints(spec, context.model().trainable));
  const auto& weighting = Get<std::string>(spec.options, "weighting");
  FL_REQUIRE(weighting == "num_examples" || weighting == "uniform", "unknown client weighting '",
             weighting, "'");
  FL_ASSIGN_OR_RETURN(const Optimizer optimizer,
                      MakeOptimizer(spec.children[0], context.model().trainable));

  RoundBuilder& round = context.round();
  Learner learner{.reads = context.ReadState(optimizer.hyperparameters)};
  for (const Variable& slot : optimizer.slots) {
    learner.carry.push_back(Fill(round.client(), slot.type, slot.initial));
  }
  learner.learn = [step = optimizer.step, constraints](Value objective,
                                                       const Values& hyperparameters, Values& slots,
                                                       Values& trainable) {
    step(hyperparameters, Gradients(objective, trainable), slots, trainable);
    if (constraints != nullptr) trainable = objective.builder->Inline(*constraints, trainable);
  };
  const PassResult end = RunModelPass(context, start, std::move(learner));

  ClientUpdate update{.weight =
                          weighting == "uniform" ? ScalarLike(end.examples, 1) : end.examples};
  for (size_t i = 0; i < start.trainable.size(); ++i) {
    update.deltas.push_back(Delta(round.AtClient(start.trainable[i]), end.weights.trainable[i]));
  }
  for (const int i : context.model().updated) {
    update.deltas.push_back(
        Delta(round.AtClient(start.non_trainable[i]), end.weights.non_trainable[i]));
  }
  return update;
}

}  // namespace fedlane
