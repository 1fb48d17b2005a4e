#ifndef FEDLANE_EXECUTOR_GRAPH_ATTRIBUTES_H_
#define FEDLANE_EXECUTOR_GRAPH_ATTRIBUTES_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/tensor.h"

namespace fedlane {

struct Graph;

using Ints = std::vector<int64_t>;
using Attribute =
    std::variant<int64_t, Ints, double, std::string, Tensor, std::shared_ptr<const Graph>>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

// In the order of Attribute's alternatives.
enum class AttributeKind { kInteger, kInts, kReal, kText, kTensor, kGraph };

struct AttributeSpec {
  std::string_view name;
  AttributeKind kind;
};

// Fails unless `attributes` holds exactly those of `specs`, each of its kind.
absl::Status CheckAttributes(const Attributes& attributes, absl::Span<const AttributeSpec> specs);

// For attributes that have passed CheckAttributes.
template <typename T>
const T& Get(const Attributes& attributes, std::string_view name) {
  return std::get<T>(attributes.find(name)->second);
}

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_GRAPH_ATTRIBUTES_H_
