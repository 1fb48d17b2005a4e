#include "executor/graph/autodiff.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "executor/ops/rules.h"
#include "tests/executor/harness.h"

namespace fedlane::testing {
namespace {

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
