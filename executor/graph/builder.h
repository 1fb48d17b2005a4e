#ifndef FEDLANE_EXECUTOR_GRAPH_BUILDER_H_
#define FEDLANE_EXECUTOR_GRAPH_BUILDER_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "executor/graph/graph.h"

namespace fedlane {

class GraphBuilder;

// A tensor in a graph under construction. The default value is none at all.
struct Value {
  GraphBuilder* builder = nullptr;
  ValueId id = -1;

  explicit operator bool() const { return builder != nullptr; }
  // Copies, because adding a node moves the builder's own.
  TensorType type() const;
  Shape shape() const { return type().shape; }
  DType dtype() const { return type().dtype; }

  bool operator==(const Value&) const = default;
};

using Values = std::vector<Value>;

Types TypesOf(absl::Span<const Value> values);

// Checks each node as it is added. The first error is kept and returned by Finish, and calls after
// it yield a placeholder, so that formulas can be written without a check on every line.
class GraphBuilder {
 public:
  GraphBuilder() = default;
  GraphBuilder(const GraphBuilder&) = delete;
  GraphBuilder& operator=(const GraphBuilder&) = delete;

  Value Input(TensorType type);
  Values Inputs(absl::Span<const TensorType> types);

  // Returns the op's outputs. After an error that is one placeholder, whatever the op.
  Values Add(std::string_view op, absl::Span<const Value> inputs, Attributes attributes = {});
  Values Add(const Op& op, absl::Span<const Value> inputs, Attributes attributes);

  // Gives the node that computes `output` attributes with which it has further outputs, after the
  // ones that it had. Returns them all.
  absl::StatusOr<Values> Widen(Value output, Attributes attributes);

  // Copies `graph` in, on `arguments`, and returns its outputs.
  Values Inline(const Graph& graph, absl::Span<const Value> arguments);

  // Keeps `error` unless there is one already, and returns a placeholder.
  Value Fail(absl::Status error);
  const absl::Status& status() const { return status_; }

  // The graph so far, without outputs.
  const Graph& graph() const { return graph_; }
  // The node that computes `value`, or null for an input. Adding a node invalidates it.
  const Node* Producer(Value value) const;

  // Leaves the builder spent.
  absl::StatusOr<Graph> Finish(absl::Span<const Value> outputs);

 private:
  absl::StatusOr<Values> TryAdd(const Op& op, absl::Span<const Value> inputs,
                                Attributes attributes);
  Value NewValue(TensorType type, int producer);

  Graph graph_;
  // By ValueId: a position in graph_.nodes, or -1.
  std::vector<int> producers_;
  absl::Status status_;
};

// The ops that GraphBuilder::Add takes by name, sorted.
std::vector<std::string> OpNames();

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_GRAPH_BUILDER_H_
