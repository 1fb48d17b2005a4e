// The gradient of a loop is a scan in the other direction.
//
// The body and its gradient are first built as one graph. The forward loop is then widened to stack
// the values that the backward half reads, so nothing is computed twice and a random mask is the
// same both ways. The gradient of a matrix that every iteration multiplies by is one large product
// after the scan, instead of a thin one in each iteration.
#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "executor/compile/simplify.h"
#include "executor/graph/autodiff.h"
#include "executor/graph/formulas.h"
#include "executor/ops/rules.h"
#include "executor/ops/scan.h"

namespace fedlane {
namespace {

// One iteration, forwards and then backwards.
struct Iteration {
  // `flowing` says which carried values have a gradient when the iteration ends.
  Iteration(const Scan& scan, const Backprop& step, const std::vector<bool>& flowing) {
    inputs = builder.Inputs(scan.body->TypesOf(scan.body->inputs));
    outputs = builder.Inline(*scan.body, inputs);
    forward_values = static_cast<ValueId>(builder.graph().types.size());
    forward_nodes = builder.graph().nodes.size();
    for (int64_t i = 0; i < std::ssize(outputs); ++i) {
      const bool flows = i < scan.carried ? flowing[i] : bool{step.gradients[i]};
      output_gradients.push_back(flows ? builder.Input(outputs[i].type()) : Value{});
    }
    Values sources;
    const auto is_source = [&](int64_t i) { return i < scan.carried || step.wanted[i]; };
    for (int64_t i = 0; i < std::ssize(inputs); ++i) {
      if (is_source(i)) sources.push_back(inputs[i]);
    }
    ListReader<Value> found(Backpropagate(builder, outputs, output_gradients, sources));
    for (int64_t i = 0; i < std::ssize(inputs); ++i) {
      input_gradients.push_back(is_source(i) ? found.Next() : Value{});
    }
  }

  // A loop inside the body gains outputs, with later ids, when it is differentiated.
  bool IsForward(ValueId id) {
    const Node* node = builder.Producer({&builder, id});
    return node != nullptr ? node < builder.graph().nodes.data() + forward_nodes
                           : id < forward_values;
  }

  GraphBuilder builder;
  ValueId forward_values;
  size_t forward_nodes;
  Values inputs, outputs, output_gradients, input_gradients;
};

// The gradient of an invariant in one iteration: a sum of products a'b, and whatever else there is.
struct InvariantGradient {
  void Add(Value term) {
    const Node* product = ProducedBy(term, "matmul");
    if (ProducedBy(term, "add") != nullptr && OperandOf(term, 0).shape() == term.shape() &&
        OperandOf(term, 1).shape() == term.shape() && ++splits < kMaxSplits) {
      Add(OperandOf(term, 0));
      Add(OperandOf(term, 1));
    } else if (product != nullptr && term.type().rank() == 2 &&
               Get<int64_t>(product->attributes, "transpose_a") != 0 &&
               Get<int64_t>(product->attributes, "transpose_b") == 0) {
      factors.insert(factors.end(), {OperandOf(term, 0), OperandOf(term, 1)});
    } else {
      rest = rest ? rest + term : term;
    }
  }

  // Sums that share their terms would unfold into exponentially many.
  static constexpr int kMaxSplits = 64;
  int splits = 0;
  // a, b, a, b and so on.
  Values factors;
  Value rest;
};

class BackwardScan {
 public:
  explicit BackwardScan(const Backprop& step)
      : step_(step), outer_(*step.inputs[0].builder), scan_(Scan::From(step.attributes)) {}

  absl::StatusOr<Values> Build() {
    Differentiate();
    FL_RETURN_IF_ERROR(iteration_->builder.status());
    PlanResults();
    if (carry_.empty() && stacked_.empty()) return Values{};

    FL_ASSIGN_OR_RETURN(const Values inputs, BuildBackwardBody());
    const Values results = AddScan(outer_, backward_, inputs);
    FL_RETURN_IF_ERROR(outer_.status());
    return Collect(results);
  }

 private:
  // A value that the backward scan carries, in the iteration's graph and at the start.
  struct Carried {
    Value before, after, first;
  };

  bool IsInvariant(int64_t input) const { return input >= scan_.carried + scan_.scanned; }

  // A gradient that reaches one carried value may reach another in the iteration before.
  void Differentiate() {
    flowing_.resize(scan_.carried);
    for (int64_t i = 0; i < scan_.carried; ++i) flowing_[i] = bool{step_.gradients[i]};
    for (std::vector<bool> tried; iteration_ == nullptr || tried != flowing_;) {
      tried = flowing_;
      iteration_ = std::make_unique<Iteration>(scan_, step_, flowing_);
      for (int64_t i = 0; i < scan_.carried; ++i) {
        if (iteration_->input_gradients[i]) flowing_[i] = true;
      }
    }
  }

  // Collect reads the results in this order.
  void PlanResults() {
    invariants_.resize(step_.inputs.size());
    for (int64_t i = 0; i < std::ssize(step_.inputs); ++i) {
      const Value gradient = iteration_->input_gradients[i];
      if (i < scan_.carried) {
        if (!flowing_[i]) continue;
        carry_.push_back({iteration_->output_gradients[i],
                          gradient ? gradient : ZerosLike(iteration_->inputs[i]),
                          step_.gradients[i] ? step_.gradients[i] : ZerosLike(step_.inputs[i])});
      } else if (gradient && !IsInvariant(i)) {
        stacked_.push_back(gradient);
      } else if (gradient) {
        invariants_[i].Add(gradient);
        stacked_ = Join({stacked_, invariants_[i].factors});
        if (!invariants_[i].rest) continue;
        const Value sum = iteration_->builder.Input(gradient.type());
        carry_.push_back({sum, sum + invariants_[i].rest, ZerosLike(step_.inputs[i])});
      }
    }
  }

  Values Collect(const Values& results) const {
    ListReader<Value> stacked(results);
    ListReader<Value> carry(stacked.Next(carry_.size()));
    const auto next_rows = [&] {
      const Value slices = stacked.Next();
      return Reshape(slices, {scan_.length * slices.shape()[1], slices.shape()[2]});
    };
    Values gradients(step_.inputs.size());
    for (int64_t i = 0; i < std::ssize(gradients); ++i) {
      if (i < scan_.carried ? flowing_[i] : bool{invariants_[i].rest}) gradients[i] = carry.Next();
      if (i >= scan_.carried && !IsInvariant(i) && iteration_->input_gradients[i]) {
        gradients[i] = stacked.Next();
      }
      for (size_t pair = 0; pair < invariants_[i].factors.size() / 2; ++pair) {
        const Value a = next_rows();
        const Value product = Matmul(a, next_rows(), true);
        gradients[i] = gradients[i] ? gradients[i] + product : product;
      }
    }
    return gradients;
  }

  // Cuts the iteration's graph in two. Sets backward_, and returns its inputs.
  absl::StatusOr<Values> BuildBackwardBody() {
    FL_RETURN_IF_ERROR(iteration_->builder.status());
    Graph body = iteration_->builder.graph();
    for (const Carried& carried : carry_) body.outputs.push_back(carried.after.id);
    for (const Value value : stacked_) body.outputs.push_back(value.id);
    std::erase_if(body.nodes, [&](const Node& node) {
      return iteration_->IsForward(node.outputs[0]) && !IsFill(node);
    });
    body = Prune(std::move(body));

    // What it reads and does not compute: all slices of each, or its one value.
    std::map<ValueId, Value> scanned, invariant;
    std::vector<ValueId> residuals;
    for (const ValueId id : ForwardValuesReadBy(body)) {
      if (id < scan_.carried || id >= std::ssize(step_.inputs)) {
        residuals.push_back(id);
      } else {
        (IsInvariant(id) ? invariant : scanned)[id] = step_.inputs[id];
      }
    }
    FL_RETURN_IF_ERROR(StackInForwardLoop(residuals, scanned));
    for (size_t i = scan_.carried; i < step_.gradients.size(); ++i) {
      if (step_.gradients[i]) scanned[iteration_->output_gradients[i].id] = step_.gradients[i];
    }

    Values inputs;
    body.inputs.clear();
    for (const Carried& carried : carry_) {
      body.inputs.push_back(carried.before.id);
      inputs.push_back(carried.first);
    }
    for (const auto* values : {&scanned, &invariant}) {
      for (const auto& [id, value] : *values) {
        body.inputs.push_back(id);
        inputs.push_back(value);
      }
    }
    backward_ = {std::make_shared<const Graph>(std::move(body)), std::ssize(carry_),
                 std::ssize(scanned), scan_.length, !scan_.reverse};
    return inputs;
  }

  std::vector<ValueId> ForwardValuesReadBy(const Graph& body) const {
    std::vector<bool> read(body.types.size());
    for (const ValueId id : body.outputs) read[id] = true;
    for (const Node& node : std::views::reverse(body.nodes)) {
      for (const ValueId id : node.outputs) read[id] = false;
      for (const ValueId id : node.inputs) read[id] = true;
    }
    std::vector<ValueId> ids;
    for (ValueId id = 0; id < std::ssize(read); ++id) {
      if (read[id] && iteration_->IsForward(id)) ids.push_back(id);
    }
    return ids;
  }

  absl::Status StackInForwardLoop(const std::vector<ValueId>& residuals,
                                  std::map<ValueId, Value>& stacked) {
    Graph body = iteration_->builder.graph();
    body.nodes.resize(iteration_->forward_nodes);
    body.inputs.resize(step_.inputs.size());
    for (const Value output : iteration_->outputs) body.outputs.push_back(output.id);
    std::vector<size_t> positions;
    for (const ValueId id : residuals) {
      const auto found = std::find(body.outputs.begin() + scan_.carried, body.outputs.end(), id);
      positions.push_back(found - body.outputs.begin());
      if (found == body.outputs.end()) body.outputs.push_back(id);
    }
    Scan widened = scan_;
    widened.body = std::make_shared<const Graph>(std::move(body));
    FL_ASSIGN_OR_RETURN(const Values outputs,
                        outer_.Widen(step_.outputs[0], widened.ToAttributes()));
    for (size_t i = 0; i < residuals.size(); ++i) stacked[residuals[i]] = outputs[positions[i]];
    return absl::OkStatus();
  }

  const Backprop& step_;
  GraphBuilder& outer_;
  const Scan scan_;

  std::vector<bool> flowing_;
  // Its inputs are its first values, so an input's id is its position.
  std::unique_ptr<Iteration> iteration_;
  std::vector<InvariantGradient> invariants_;
  std::vector<Carried> carry_;
  Values stacked_;
  Scan backward_;
};

}  // namespace

Values LoopGradient(const Backprop& step) {
  absl::StatusOr<Values> gradients = BackwardScan(step).Build();
  if (gradients.ok()) return *std::move(gradients);
  return {step.inputs[0].builder->Fail(gradients.status())};
}

}  // namespace fedlane
