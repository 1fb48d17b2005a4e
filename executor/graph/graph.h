#ifndef FEDLANE_EXECUTOR_GRAPH_GRAPH_H_
#define FEDLANE_EXECUTOR_GRAPH_GRAPH_H_

#include <vector>

#include "absl/types/span.h"
#include "executor/graph/attributes.h"
#include "executor/tensor.h"

namespace fedlane {

struct Op;

using ValueId = int;
using Types = std::vector<TensorType>;

struct Node {
  const Op* op = nullptr;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  Attributes attributes;
};

// Flat, typed SSA with static shapes. A GraphBuilder makes it, so it is always well formed, and
// each node stands after those that it reads.
struct Graph {
  // By ValueId.
  Types types;
  std::vector<ValueId> inputs;
  std::vector<Node> nodes;
  std::vector<ValueId> outputs;

  Types TypesOf(absl::Span<const ValueId> values) const {
    Types result;
    result.reserve(values.size());
    for (const ValueId value : values) result.push_back(types[value]);
    return result;
  }
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_GRAPH_GRAPH_H_
