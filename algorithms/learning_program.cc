#include "algorithms/learning_program.h"

#include <algorithm>
#include <string_view>

#include "algorithms/parts.h"
#include "executor/status_macros.h"

namespace fedlane {
namespace {

template <typename Function>
struct Named {
  std::string_view name;
  Function* function;
};

constexpr Named<Distributor> kDistributors[] = {{"broadcast", Broadcast}};
constexpr Named<ClientWork> kClientWorks[] = {{"model_delta", ModelDeltaWork},
                                              {"evaluation", EvaluationWork}};
constexpr Named<Aggregator> kAggregators[] = {{"mean", WeightedMean},
                                              {"unweighted_mean", UnweightedMean}};
constexpr Named<Finalizer> kFinalizers[] = {{"apply_optimizer", ApplyOptimizer},
                                            {"keep_weights", KeepWeights}};
constexpr Named<OptimizerMaker> kOptimizers[] = {
    {"sgdm", MakeSgdm}, {"adam", MakeAdam}, {"traced_optimizer", MakeTraced}};

template <typename Function, size_t kCount>
absl::StatusOr<Function*> Find(const Named<Function> (&parts)[kCount], const std::string& role,
                               const PartSpec& spec) {
  for (const Named<Function>& part : parts) {
    if (part.name == spec.name) return part.function;
  }
  return absl::InvalidArgumentError(absl::StrCat("unknown ", role, " '", spec.name, "'"));
}

absl::Status CheckSignature(const ModelSignature& model) {
  for (const TensorType& type :
       Join({model.trainable, model.non_trainable, model.metric_state, model.tallies})) {
    FL_RETURN_IF_ERROR(type.Validate());
  }
  for (const TensorType& type : model.trainable) {
    FL_REQUIRE(type.dtype == DType::kFloat32, "a trainable weight cannot be ", type.Text());
  }
  int previous = -1;
  for (const int index : model.updated) {
    FL_REQUIRE(index > previous && index < std::ssize(model.non_trainable),
               "the updated weights must be ascending positions among the non-trainable ones");
    previous = index;
  }
  return absl::OkStatus();
}

Values ReadWeights(RoundBuilder& round, const std::string& name, const Types& types) {
  Values values;
  for (const Variable& weight : VariablesLike(name, types)) {
    values.push_back(round.Input(weight.name, weight.type));
  }
  return values;
}

void WriteChangedWeights(RoundBuilder& round, const std::string& name, const Values& before,
                         const Values& after) {
  for (size_t i = 0; i < before.size(); ++i) {
    if (after[i] != before[i]) round.Output(absl::StrCat(name, "/", i), after[i]);
  }
}

// Builds the round, and lists the state that its parts declare.
absl::StatusOr<Round> Assemble(const LearningProgram& program, std::vector<Variable>& state) {
  FL_RETURN_IF_ERROR(CheckSignature(program.model));
  RoundBuilder round;
  const auto run = [&](const auto& parts, const std::string& role, const PartSpec& spec,
                       const auto&... arguments) {
    PartContext context(round, program.model, spec, role, state);
    const auto part = Find(parts, role, spec);
    return part.ok() ? (*part)(context, arguments...) : part.status();
  };

  const Weights global{ReadWeights(round, "trainable", program.model.trainable),
                       ReadWeights(round, "non_trainable", program.model.non_trainable)};
  FL_ASSIGN_OR_RETURN(const Weights start,
                      run(kDistributors, "distributor", program.distributor, global));
  FL_ASSIGN_OR_RETURN(const ClientUpdate update,
                      run(kClientWorks, "client_work", program.client_work, start));
  FL_ASSIGN_OR_RETURN(const Values deltas,
                      run(kAggregators, "aggregator", program.aggregator, update));
  FL_ASSIGN_OR_RETURN(const Weights next,
                      run(kFinalizers, "finalizer", program.finalizer, global, deltas));
  WriteChangedWeights(round, "trainable", global.trainable, next.trainable);
  WriteChangedWeights(round, "non_trainable", global.non_trainable, next.non_trainable);
  return round.Finish();
}

}  // namespace

absl::StatusOr<Optimizer> MakeOptimizer(const PartSpec& spec, const Types& weights) {
  FL_ASSIGN_OR_RETURN(OptimizerMaker* const make, Find(kOptimizers, "optimizer", spec));
  return make(spec, weights);
}

absl::StatusOr<Round> BuildLearningRound(const LearningProgram& program) {
  std::vector<Variable> state;
  return Assemble(program, state);
}

absl::StatusOr<Round> BuildInitializeRound(const LearningProgram& program) {
  std::vector<Variable> state;
  FL_RETURN_IF_ERROR(Assemble(program, state).status());
  RoundBuilder round;
  for (const Variable& variable : state) {
    round.Output(variable.name, Fill(round.update(), variable.type, variable.initial));
  }
  return round.Finish();
}

std::vector<std::string> PartNames() {
  std::vector<std::string> names;
  const auto add = [&](const auto& parts) {
    for (const auto& part : parts) names.emplace_back(part.name);
  };
  add(kDistributors);
  add(kClientWorks);
  add(kAggregators);
  add(kFinalizers);
  add(kOptimizers);
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace fedlane
