// Every method of convolution against the defining sum in double precision.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "executor/graph/autodiff.h"
#include "tests/executor/harness.h"

namespace fedlane::testing {
namespace {

struct Case {
  const char* name;
  int64_t images, height, width, channels, filters, window, stride, pad, groups;
};

class ConvolutionTest : public ::testing::TestWithParam<Case> {};

TEST_P(ConvolutionTest, MatchesItsDefinitionOnAnyNumberOfThreads) {
  const auto [name, images, height, width, channels, filters, window, stride, pad, groups] =
      GetParam();
  GraphBuilder builder;
  const int64_t depth = channels / groups;
  const Values in = builder.Inputs(
      {Floats({images, height, width, channels}), Floats({window, window, depth, filters})});
  const Value result = Apply("conv", in,
                             {{"window", Ints{window, window}},
                              {"strides", Ints{stride, stride}},
                              {"dilations", Ints{1, 1}},
                              {"pads_before", Ints{pad, pad}},
                              {"pads_after", Ints{0, pad}},
                              {"groups", groups}});
  const Shape shape = result.shape();
  const Values gradients = Gradients(Total(result * builder.Input(result.type())), in);
  const Graph graph = builder.Finish({gradients[0], gradients[1], result}).value();

  std::mt19937 random(0);
  std::vector<Tensor> inputs;
  std::vector<std::vector<double>> expected;
  for (const ValueId id : graph.inputs) {
    inputs.push_back(RandomTensor(graph.types[id].shape, random));
    expected.emplace_back(graph.types[id].elements());
  }
  const float *x = inputs[0].elements<float>().data(), *w = inputs[1].elements<float>().data(),
              *y = inputs[2].elements<float>().data();
  double *dx = expected[0].data(), *dw = expected[1].data(), *sums = expected[2].data();
  for (int64_t at = 0; at < ElementCount(shape); ++at) {
    const int64_t filter = at % filters, pixel = at / filters;
    for (int64_t tap = 0; tap < window * window; ++tap) {
      const int64_t row = pixel / shape[2] % shape[1] * stride + tap / window - pad;
      const int64_t column = pixel % shape[2] * stride + tap % window - pad;
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      int64_t i = ((pixel / shape[2] / shape[1] * height + row) * width + column) * channels +
                  filter / (filters / groups) * depth;
      for (int64_t j = tap * depth * filters + filter, end = i + depth; i < end;
           ++i, j += filters) {
        sums[at] += double{x[i]} * w[j];
        dx[i] += double{y[at]} * w[j];
        dw[j] += double{y[at]} * x[i];
      }
    }
  }

  const std::vector<Tensor> actual = RunGraph(graph, inputs);
  for (int role = 0; role < 3; ++role) {
    double largest = 0, error = 0;
    const float* found = actual[role].elements<float>().data();
    for (const double value : expected[role]) {
      largest = std::max(largest, std::abs(value));
      // Written so that a NaN stays.
      if (const double own = std::abs(*found++ - value); own > error || std::isnan(own))
        error = own;
    }
    EXPECT_LT(error, 2e-5 * largest) << "role " << role;
  }
  for (const int threads : {2, 7}) EXPECT_TRUE(RunGraph(graph, inputs, {}, threads) == actual);
}

INSTANTIATE_TEST_SUITE_P(
    Methods, ConvolutionTest,
    ::testing::Values(Case{"WinogradWholeTiles", 9, 10, 10, 16, 24, 3, 1, 0, 1},
                      Case{"WinogradPaddedOddChannels", 7, 11, 9, 19, 17, 3, 1, 1, 1},
                      Case{"WinogradSeveralBlocksAndShares", 4, 35, 33, 16, 16, 3, 1, 1, 1},
                      Case{"InPlaceOneChannel", 11, 28, 28, 1, 6, 5, 1, 0, 1},
                      Case{"InPlaceGroups", 3, 50, 41, 6, 34, 3, 1, 2, 2},
                      Case{"CopiedPatches", 5, 23, 21, 21, 27, 3, 2, 1, 1},
                      Case{"CopiedPatchesInGroups", 3, 9, 8, 26, 30, 5, 1, 2, 2},
                      Case{"Depthwise", 9, 40, 30, 21, 21, 3, 1, 1, 21}),
    [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace fedlane::testing
