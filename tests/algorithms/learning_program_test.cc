#include "algorithms/learning_program.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "algorithms/client_work/local_training.h"
#include "algorithms/part_program.h"
#include "executor/graph/autodiff.h"
#include "tests/executor/harness.h"

namespace fedlane::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::Pair;

const TensorType kCounter{DType::kInt32, {}};

// One weight w with the objective w x, so that the gradient is the example itself; a frozen weight;
// and a counter of steps.
LearningProgram FedAvg(const std::string& aggregator = "mean") {
  const PartSpec sgd{"sgdm", {{"learning_rate", 1.0}}};
  return {.model = {{Floats({})}, {Floats({}), kCounter}, {1}},
          .distributor = {"broadcast"},
          .client_work = {"model_delta", {{"weighting", "num_examples"}}, {sgd}},
          .aggregator = {aggregator, {}, {{"sum", {}, {}, "value"}, {"sum", {}, {}, "weight"}}},
          .finalizer = {"apply_optimizer", {}, {sgd}}};
}

Graph Step() {
  GraphBuilder builder;
  const Values in =
      builder.Inputs({Floats({}), Floats({}), kCounter, {DType::kInt32, {2}}, Floats({1})});
  return builder.Finish({Total(in[0] * in[4]), in[2] + 1}).value();
}

std::map<std::string, double> RunRound(const LearningProgram& program,
                                       const std::vector<std::vector<float>>& clients,
                                       const std::vector<NamedTensor>& more_inputs = {}) {
  Cohort cohort;
  for (const std::vector<float>& examples : clients) cohort.Add(examples);
  const Tensor one = Tensor::Scalar(DType::kFloat32, 1);
  const RoundResult result =
      cohort
          .Run(BuildLearningRound(program).value(), Step(),
               Join<NamedTensor>({{{"trainable/0", one},
                                   {"non_trainable/0", one},
                                   {"non_trainable/1", Tensor::Scalar(DType::kInt32, 1 << 30)},
                                   {"client_work/learning_rate", one},
                                   {"finalizer/learning_rate", one}},
                                  more_inputs}),
               {})
          .value();
  std::map<std::string, double> outputs;
  for (const auto& [name, tensor] : result.outputs) {
    outputs[name] = tensor.type().dtype == DType::kFloat32
                        ? double{tensor.elements<float>()[0]}
                        : static_cast<double>(tensor.elements<int32_t>()[0]);
  }
  return outputs;
}

TEST(FedAvg, WeighsClientsByTheirExamplesAndReturnsOnlyWhatChanges) {
  // The deltas are 6 and 2; the clients take 3 steps and 1, whose weighted mean 2.5 rounds to even.
  EXPECT_THAT(RunRound(FedAvg(), {{1, 2, 3}, {2}}),
              ElementsAre(Pair("metrics/finalizer/update_non_finite", 0),
                          Pair("non_trainable/1", (1 << 30) + 2),
                          Pair("trainable/0", 1 - (3 * 6 + 1 * 2) / 4.0)));
}

TEST(FedAvg, AnUnweightedMeanCountsOnlyTheClientsThatAreKept) {
  EXPECT_EQ(RunRound(FedAvg("unweighted_mean"), {{1, 2, 3}, {}, {2}, {NAN}})["trainable/0"],
            1 - (6 + 2) / 2.0);
}

TEST(FedAvg, KeepsTheWeightsWhenNoClientIsKept) {
  EXPECT_THAT(RunRound(FedAvg(), {{INFINITY}}),
              ElementsAre(Pair("metrics/finalizer/update_non_finite", 1),
                          Pair("non_trainable/1", 1 << 30), Pair("trainable/0", 1)));
}

TEST(FedAvg, RunsATracedOptimizerAndThenTheConstraints) {
  GraphBuilder step;
  const Values in = step.Inputs(Types(4, Floats({})));
  const Value sum = in[1] + in[3];
  GraphBuilder floor;
  const Value weight = floor.Input(Floats({}));
  LearningProgram program = FedAvg();
  program.client_work.children[0] = {
      "traced_optimizer",
      {{"step", std::make_shared<const Graph>(step.Finish({sum, in[2] - in[0] * sum}).value())},
       {"names", "learning_rate\nsum/0"},
       {"initial", MakeTensor({2}, {1, 2})},
       {"hyperparameters", int64_t{1}}}};
  program.client_work.options["constraints"] = std::make_shared<const Graph>(
      floor.Finish({Apply("maximum", {weight, ScalarLike(weight, -4)})}).value());
  // The sum goes 2, 7, -1, and so the weight 1, -6 held at -4, -3.
  EXPECT_EQ(RunRound(program, {{5, -8}})["trainable/0"], -3);
}

TEST(Initialize, GivesEachPartsStateMeasurementsAndTraffic) {
  LearningProgram program = FedAvg();
  program.finalizer.children[0] = {
      "adam", {{"learning_rate", 0.1}, {"beta_1", 0.9}, {"beta_2", 0.99}, {"epsilon", 1e-7}}};
  ThreadPool pool(1);
  const std::atomic<bool> cancelled = false;
  const auto round = CompileRound(BuildInitializeRound(program).value(), BestKernels()).value();
  const RoundResult result = RoundRun::Start({round}, pool, cancelled).value()->Finish().value();

  std::vector<std::string> names;
  names.reserve(result.outputs.size());
  for (const NamedTensor& output : result.outputs) names.push_back(output.name);
  EXPECT_THAT(
      names, ElementsAre("client_work/learning_rate", "finalizer/learning_rate", "finalizer/beta_1",
                         "finalizer/beta_2", "finalizer/epsilon", "finalizer/step",
                         "finalizer/accumulator/0", "finalizer/preconditioner/0",
                         "metrics/aggregator/value", "metrics/aggregator/weight",
                         "metrics/finalizer/update_non_finite", "bytes/received", "bytes/sent"));
  EXPECT_THAT(Elements(result.outputs[3].tensor), ElementsAre(FloatEq(0.99F)));
}

// Sums the gradients in a silent pass, then trains with that sum times the step's number added to
// each gradient, and from a momentum that stays at 100.
absl::StatusOr<ClientUpdate> TwoPasses(PartContext& context, const Weights& start) {
  FL_ASSIGN_OR_RETURN(const LocalTraining training, LocalTraining::Read(context, start));
  RoundBuilder& round = context.round();
  const auto add_gradient = [](BatchStep& step) {
    step.carry[0] = step.carry[0] + Gradients(step.objective, step.trainable)[0];
  };
  const PassResult first = RunModelPass(
      context, start,
      {.carry = {Fill(round.client(), {}, 0)}, .learn = add_gradient, .reports_metrics = false});
  const auto add_sum = [](BatchStep& step, Values& gradients) {
    gradients[0] = gradients[0] + step.reads[0] * Cast(step.number, DType::kFloat32);
  };
  const PassResult end = training.Run({.reads = first.carry,
                                       .before_step = add_sum,
                                       .fixed_slots = {Fill(round.prepare(), {}, 100)},
                                       .counts_steps = true});
  ClientUpdate update = training.Update(end);
  update.at_server = [steps = round.Sum(end.steps)](Values& deltas) {
    deltas[0] = deltas[0] * steps;
  };
  return update;
}
const Registration kTwoPasses("two_passes", TwoPasses);

TEST(LocalTraining, TakesHooksAndFollowsASilentPass) {
  LearningProgram program = FedAvg();
  program.client_work.name = "two_passes";
  program.client_work.children[0].options["momentum"] = 1.0;
  EXPECT_EQ(BuildLearningRound(program).value().tallies.size(), 2);
  // Three steps, each of 100 + x + 6 * number.
  EXPECT_EQ(RunRound(program, {{1, 2, 3}},
                     {{"client_work/momentum", Tensor::Scalar(DType::kFloat32, 1)}})["trainable/0"],
            1 - 3 * (300 + 6 + 6 * 3));
}

// Gives normal draws from the keys of the round and each client, and the round's number.
absl::StatusOr<Values> Draws(PartContext& context, const Contribution& /*client*/) {
  const Shape shape = {20000};
  context.Measure("round", Normal(context.RoundKey(), shape, 0));
  context.Measure("clients", context.round().Sum(Normal(context.ClientKey(), shape, 0)));
  context.Measure("number", Cast(context.round().RoundNumber(), DType::kFloat32));
  return Values{};
}
const Registration kDraws("draws", Draws);

TEST(PartKeys, FollowTheSeedTheRoundAndTheClient) {
  const auto round = CompileRound(BuildAggregatorRound({{"draws"}}).value(), BestKernels()).value();
  const auto draw = [&](uint64_t seed, int64_t number) {
    ThreadPool pool(2);
    const std::atomic<bool> cancelled = false;
    const auto run = RoundRun::Start({round, {}, {}, seed, number, 4}, pool, cancelled).value();
    EXPECT_TRUE(run->Work({{0, 0}, {1, 1}, {2, 2}, {3, 3}}, {}).ok());
    std::vector<std::vector<float>> draws;
    const RoundResult result = run->Finish().value();
    draws.reserve(result.outputs.size());
    for (const NamedTensor& output : result.outputs) draws.push_back(Elements(output.tensor));
    return draws;
  };
  const auto mean_product = [](const std::vector<float>& a, const std::vector<float>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0) / std::ssize(a);
  };
  const auto first = draw(1, 0), later = draw(1, 7), other = draw(2, 0);
  EXPECT_EQ(first, draw(1, 0));
  EXPECT_THAT(later[2], ElementsAre(7));
  // Four standard errors. The clients' draws are independent, so their variances add.
  for (const int i : {0, 1}) {
    const double variance = i == 1 ? 4 : 1;
    EXPECT_NEAR(mean_product(first[i], first[i]) / variance, 1, 0.04);
    EXPECT_NEAR(mean_product(first[i], other[i]) / variance, 0, 0.03);
    EXPECT_NEAR(mean_product(first[i], later[i]) / variance, 0, 0.04);
  }
  EXPECT_NEAR(mean_product(first[0], first[1]), 0, 0.06);
}

TEST(Registration, GivesEachNameOnce) {
  const std::vector<std::string> names = PartNames();
  EXPECT_THAT(names, ::testing::IsSupersetOf({"broadcast", "model_delta", "mean", "sgdm"}));
  EXPECT_EQ(std::ranges::adjacent_find(names), names.end());
}

TEST(LearningProgram, NamesWhatIsWrongWithIt) {
  const auto error = [](void (*spoil)(LearningProgram&)) {
    LearningProgram program = FedAvg();
    spoil(program);
    const absl::StatusOr<Round> round = BuildLearningRound(program);
    if (!round.ok()) return std::string(round.status().message());
    return std::string(
        CompileStep(CompileRound(*round, BestKernels()).value(), Step()).status().message());
  };
  EXPECT_EQ(error([](auto& p) { p.aggregator.name = "sgdm"; }), "unknown aggregator 'sgdm'");
  EXPECT_EQ(error([](auto& p) { p.finalizer.children.clear(); }),
            "apply_optimizer wraps 1 parts, not 0");
  EXPECT_EQ(error([](auto& p) { p.finalizer.children[0].options["decay"] = 0.1; }),
            "sgdm does not take 'decay'");
  EXPECT_EQ(error([](auto& p) { p.client_work = {"evaluation"}; }),
            "the clients send no update for the server's optimizer");
  EXPECT_EQ(error([](auto& p) { p.model.trainable = {kCounter}; }),
            "a trainable weight cannot be int32[]");
  EXPECT_EQ(error([](auto& p) { p.client_work.options["personal"] = Ints{3}; }),
            "the personal weights must be ascending positions among the model's");
  EXPECT_EQ(error([](auto& p) { p.model.updated = {2}; }),
            "the updated weights must be ascending positions among the non-trainable ones");
  EXPECT_EQ(error([](auto& p) { p.model.tallies = {kCounter}; }),
            "the model's step has 2 outputs, not 3");
}

}  // namespace
}  // namespace fedlane::testing
