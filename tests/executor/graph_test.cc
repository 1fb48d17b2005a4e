#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "executor/graph/autodiff.h"
#include "tests/executor/harness.h"

namespace fedlane::testing {
namespace {

using ::testing::HasSubstr;

std::string ErrorOf(std::string_view op, const Types& inputs, Attributes attributes = {}) {
  GraphBuilder builder;
  const Values outputs = builder.Add(op, builder.Inputs(inputs), std::move(attributes));
  return std::string(builder.Finish(outputs).status().message());
}

TEST(GraphBuilder, NamesTheOpAndWhatIsWrong) {
  const TensorType ints{DType::kInt32, {3}};
  EXPECT_EQ(ErrorOf("cosh", {Floats({})}), "unknown op 'cosh'");
  EXPECT_EQ(ErrorOf("add", {Floats({})}), "add: cannot take 1 inputs");
  EXPECT_EQ(ErrorOf("add", {Floats({3}), ints}), "add: cannot take (float32[3], int32[3])");
  EXPECT_EQ(ErrorOf("add", {Floats({2}), Floats({3})}),
            "add: cannot broadcast (float32[2], float32[3]) together");
  EXPECT_EQ(ErrorOf("reshape", {ints}), "reshape: needs 'shape', a list of integers");
  EXPECT_EQ(ErrorOf("exp", {Floats({})}, {{"base", 2.0}}), "exp: does not take 'base'");
  EXPECT_THAT(ErrorOf("broadcast_to", {Floats({})}, {{"shape", Ints{1 << 20, 1 << 20}}}),
              HasSubstr("exceeds the limit"));
  EXPECT_THAT(
      ErrorOf("slice", {ints}, {{"starts", Ints{1}}, {"steps", Ints{2}}, {"sizes", Ints{2}}}),
      HasSubstr("does not lie within int32[3]"));
}

TEST(GraphBuilder, KeepsTheFirstError) {
  GraphBuilder builder;
  const Value x = builder.Input(Floats({2, 3}));
  const Value result = Apply("cosh", {Matmul(x, x) + 1});
  EXPECT_EQ(builder.Finish({result}).status().message(),
            "matmul: cannot multiply float32[2,3] by float32[2,3]");
}

// Whatever a shape rule accepts has to be safe to differentiate, compile and run.
TEST(GraphBuilder, AcceptsOnlyCallsThatRun) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  const auto some_ints = [&](int low) {
    Ints values(below(4));
    for (int64_t& value : values) value = low + below(4);
    return values;
  };
  for (const std::string& name : OpNames()) {
    const Op& op = *FindOp(name);
    for (int attempt = 0; attempt < 400; ++attempt) {
      GraphBuilder builder;
      std::vector<Tensor> arguments;
      Values inputs;
      for (int64_t i = op.inputs == kAnyInputs ? 1 + below(2) : op.inputs; i > 0; --i) {
        const TensorType type{static_cast<DType>(below(2) * below(3)), some_ints(0)};
        inputs.push_back(builder.Input(type));
        std::memset(arguments.emplace_back(Tensor::Allocate(type).value()).data(), 0, type.bytes());
      }
      Attributes attributes;
      for (const AttributeSpec& spec : op.attributes) {
        const Attribute choices[] = {below(4) - 1,
                                     some_ints(-below(2)),
                                     0.5,
                                     "int32",
                                     Tensor::Scalar(DType::kFloat32, 1),
                                     std::make_shared<const Graph>()};
        attributes[std::string(spec.name)] = choices[static_cast<int>(spec.kind)];
      }
      Values outputs = builder.Add(name, inputs, attributes);
      if (!builder.status().ok()) continue;
      outputs = Join({outputs, Gradients(Total(Cast(outputs[0], DType::kFloat32)), inputs)});
      const absl::StatusOr<Graph> graph = builder.Finish(outputs);
      ASSERT_TRUE(graph.ok()) << name << ": " << graph.status();
      EXPECT_EQ(RunGraph(*graph, arguments).size(),
                RunGraph(*graph, arguments, {.optimize = false}).size())
          << name;
    }
  }
}

}  // namespace
}  // namespace fedlane::testing
