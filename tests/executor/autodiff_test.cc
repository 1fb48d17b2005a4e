#include "executor/graph/autodiff.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "executor/compile/simplify.h"
#include "executor/ops/rules.h"
#include "tests/executor/harness.h"

namespace fedlane::testing {
namespace {

using ::testing::ElementsAre;

TEST(Autodiff, DifferentiatesAGradient) {
  GraphBuilder builder;
  const Value x = builder.Input(Floats({2}));
  const Value first = Gradients(Total(x * x * x), {x})[0];
  const Value second = Gradients(Total(first), {x})[0];
  const auto results =
      RunGraph(builder.Finish({first, second}).value(), {MakeTensor({2}, {2, -3})});
  EXPECT_THAT(Elements(results[0]), ElementsAre(12, 27));
  EXPECT_THAT(Elements(results[1]), ElementsAre(12, -18));
}

TEST(Autodiff, GivesZerosWhereNothingFlows) {
  GraphBuilder builder;
  const Values x = builder.Inputs({Floats({1}), Floats({1})});
  const Values gradients = Gradients(Total(x[0] * Apply("stop_gradient", {x[0] * x[1]})), x);
  const auto results =
      RunGraph(builder.Finish(gradients).value(), {MakeTensor({1}, {2}), MakeTensor({1}, {5})});
  EXPECT_THAT(Elements(results[0]), ElementsAre(10));
  EXPECT_THAT(Elements(results[1]), ElementsAre(0));
}

TEST(Autodiff, TakesNoGradientForTheDataOrFrozenWeights) {
  GraphBuilder builder;
  const Values in = builder.Inputs({Floats({4, 3}), Floats({3, 3}), Floats({3, 2})});
  const Values gradients = Gradients(Total(Matmul(Matmul(in[0], in[1]), in[2])), {in[2]});
  const Graph graph = Prune(builder.Finish(gradients).value());
  const auto is_matmul = [](const Node& node) { return node.op->name == "matmul"; };
  EXPECT_EQ(std::count_if(graph.nodes.begin(), graph.nodes.end(), is_matmul), 2);
}

TEST(Autodiff, JoinsTheGradientsOfSlicesOnlyIfTheyCoverTheirSourceOnce) {
  struct Case {
    // Start and size.
    std::vector<std::pair<int, int>> slices;
    bool joined;
  };
  for (const auto& [slices, joined] : std::vector<Case>{{{{2, 1}, {0, 2}, {3, 2}}, true},
                                                        {{{0, 2}, {3, 2}}, false},
                                                        {{{0, 2}, {2, 2}}, false},
                                                        {{{0, 3}, {2, 2}}, false},
                                                        {{{0, 2}, {2, 3}, {0, 2}}, false}}) {
    GraphBuilder builder;
    const Value x = builder.Input(Floats({2, 5}));
    Value loss = ScalarLike(x, 0);
    std::vector<float> expected(10);
    float weight = 1;
    for (const auto& [start, size] : slices) {
      weight *= 2;
      loss = loss + Total(SliceAxis(x, 1, start, size)) * weight;
      for (int i = start; i < start + size; ++i) expected[i + 5] = expected[i] += weight;
    }
    const Value gradient = Gradients(loss, {x})[0];
    EXPECT_EQ(ProducedBy(gradient, "concatenate") != nullptr, joined);
    std::mt19937 random(0);
    const Graph graph = builder.Finish({gradient}).value();
    EXPECT_EQ(Elements(RunGraph(graph, {RandomTensor({2, 5}, random)})[0]), expected);
  }
}

// A mistake here reads past a vector, which only `./dev sanitize` is sure to notice.
TEST(Autodiff, AddsTheGradientsOfAnOutputThatStandsTwice) {
  GraphBuilder builder;
  const Value x = builder.Input(Floats({})), y = x * x;
  const Values gradients =
      Backpropagate(builder, {y, y}, {ScalarLike(x, 1), ScalarLike(x, 2)}, {x});
  const Graph graph = builder.Finish(gradients).value();
  EXPECT_EQ(Elements(RunGraph(graph, {MakeTensor({}, {5})})[0]), std::vector<float>{30});
}

}  // namespace
}  // namespace fedlane::testing
