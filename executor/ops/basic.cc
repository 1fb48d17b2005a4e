// Constants, and the ops that steer differentiation.
#include "executor/graph/autodiff.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"

namespace fedlane {
namespace {

Op PassThrough(std::string_view name, std::function<Values(const Backprop&)> gradient) {
  return {.name = name,
          .infer = [](const OpCall& call) { return call.inputs; },
          .gradient = std::move(gradient),
          .simplify = [](absl::Span<const Value> inputs, const Attributes&) { return inputs[0]; },
          .is_view = true};
}

}  // namespace

std::vector<Op> BasicOps() {
  return {
      // The compiler reads its tensor in place.
      {.name = "constant",
       .inputs = 0,
       .attributes = {{"value", AttributeKind::kTensor}},
       .infer =
           [](const OpCall& call) { return Types{Get<Tensor>(call.attributes, "value").type()}; }},
      PassThrough("identity", [](const Backprop& step) { return step.gradients; }),
      PassThrough("stop_gradient", nullptr),
      // (y, x...) -> dy/dx...
      {.name = "gradient",
       .inputs = kAnyInputs,
       .expand = [](absl::Span<const Value> inputs, const Attributes&) -> absl::StatusOr<Values> {
         FL_REQUIRE(inputs.size() > 1, "needs something to differentiate by");
         return Gradients(inputs[0], inputs.subspan(1));
       }},
  };
}

}  // namespace fedlane
