#include "executor/compile/carry_layout.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "executor/graph/formulas.h"
#include "executor/ops/rules.h"

namespace fedlane {
namespace {

// No optimizer's formula is deeper.
constexpr int kMaxFormulaDepth = 64;
// With fewer, what a product gains from a matrix in rows, the update of those short rows loses.
constexpr int64_t kLeastColumns = 16;

Value Decode(Value stored, const Ints& permutation) {
  if (permutation.empty()) return stored;
  return Transpose(Reshape(stored, Permute(stored.shape(), permutation)), Inverse(permutation));
}

Value Encode(Value value, const Ints& permutation) {
  return permutation.empty() ? value : Reshape(Transpose(value, permutation), value.shape());
}

// Transposes a value by transposing the leaves of its element-wise formula, where it then cancels.
class FormulaTransposer {
 public:
  explicit FormulaTransposer(Ints permutation) : permutation_(std::move(permutation)) {}

  Value Transposed(Value value, int depth = 0) {
    Value& known = transposed_[value.id];
    if (known) return known;
    Shape shape = value.shape();
    const Node* producer = value.builder->Producer(value);
    if (producer == nullptr || !producer->op->map || shape.size() != permutation_.size() ||
        depth == kMaxFormulaDepth) {
      shape.insert(shape.begin(), permutation_.size() - shape.size(), 1);
      return known = Transpose(Reshape(value, shape), permutation_);
    }
    const Node node = *producer;
    Values operands;
    for (const ValueId id : node.inputs) {
      const Value operand{value.builder, id};
      operands.push_back(operand.shape().empty() ? operand : Transposed(operand, depth + 1));
    }
    const Value result = node.op->name == "broadcast_to"
                             ? operands[0]
                             : value.builder->Add(*node.op, operands, node.attributes)[0];
    return known = BroadcastTo(result, Permute(shape, permutation_));
  }

 private:
  Ints permutation_;
  std::map<ValueId, Value> transposed_;
};

// The order of axes in which each reader of an input would like it, with their number.
std::map<ValueId, std::map<Ints, int>> CountVotes(const Graph& body) {
  std::map<ValueId, std::map<Ints, int>> votes;
  for (const Node& node : body.nodes) {
    if (node.op->name == "transpose") {
      ++votes[node.inputs[0]][Get<Ints>(node.attributes, "permutation")];
    } else if (node.op->name == "matmul" && body.types[node.inputs[1]].rank() == 2 &&
               body.types[node.outputs[0]].shape[1] >= kLeastColumns) {
      ++votes[node.inputs[1]]
             [Get<int64_t>(node.attributes, "transpose_b") != 0 ? Ints{1, 0} : Ints{}];
    }
  }
  return votes;
}

absl::StatusOr<Graph> Convert(const Types& carry, const CarryLayout& layout,
                              Value (*convert)(Value, const Ints&)) {
  GraphBuilder builder;
  Values values = builder.Inputs(carry);
  for (size_t i = 0; i < values.size(); ++i) values[i] = convert(values[i], layout[i]);
  return builder.Finish(values);
}

}  // namespace

CarryLayout ChooseCarryLayout(const Graph& body, int carried) {
  auto votes = CountVotes(body);
  // By ValueId. An optimizer's slots follow their weight, through the formula of its next value.
  std::vector<Ints> wishes(body.types.size());
  for (int i = 0; i < carried; ++i) {
    const std::map<Ints, int>& own = votes[body.inputs[i]];
    // The first of equals is the empty permutation.
    const auto best = std::max_element(
        own.begin(), own.end(), [](const auto& a, const auto& b) { return a.second < b.second; });
    if (best != own.end()) wishes[body.inputs[i]] = wishes[body.outputs[i]] = best->first;
  }
  for (const Node& node : std::views::reverse(body.nodes)) {
    const ValueId result = node.outputs[0];
    for (const ValueId id : node.inputs) {
      if (node.op->map && wishes[id].empty() && body.types[id].shape == body.types[result].shape) {
        wishes[id] = wishes[result];
      }
    }
  }
  CarryLayout layout;
  for (int i = 0; i < carried; ++i) layout.push_back(wishes[body.inputs[i]]);
  if (layout == CarryLayout(carried)) layout.clear();
  return layout;
}

absl::StatusOr<Graph> ApplyCarryLayout(const Graph& body, const CarryLayout& layout) {
  GraphBuilder builder;
  Values inputs = builder.Inputs(body.TypesOf(body.inputs));
  for (size_t i = 0; i < layout.size(); ++i) inputs[i] = Decode(inputs[i], layout[i]);
  Values outputs = builder.Inline(body, inputs);
  FL_RETURN_IF_ERROR(builder.status());
  for (size_t i = 0; i < layout.size(); ++i) {
    if (layout[i].empty()) continue;
    outputs[i] = Reshape(FormulaTransposer(layout[i]).Transposed(outputs[i]), outputs[i].shape());
  }
  return builder.Finish(outputs);
}

absl::StatusOr<Graph> EnterCarryLayout(const Types& carry, const CarryLayout& layout) {
  return Convert(carry, layout, Encode);
}

absl::StatusOr<Graph> LeaveCarryLayout(const Types& carry, const CarryLayout& layout) {
  return Convert(carry, layout, Decode);
}

}  // namespace fedlane
