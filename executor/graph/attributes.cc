#include "executor/graph/attributes.h"

#include <algorithm>

#include "executor/status_macros.h"

namespace fedlane {

absl::Status CheckAttributes(const Attributes& attributes, absl::Span<const AttributeSpec> specs) {
  constexpr const char* kKinds[] = {"an integer", "a list of integers", "a real number",
                                    "text",       "a tensor",           "a graph"};
  for (const AttributeSpec& spec : specs) {
    const auto found = attributes.find(spec.name);
    const auto kind = static_cast<size_t>(spec.kind);
    FL_REQUIRE(found != attributes.end() && found->second.index() == kind, "needs '",
               std::string(spec.name), "', ", kKinds[kind]);
  }
  for (const auto& attribute : attributes) {
    const auto matches = [&](const AttributeSpec& spec) { return spec.name == attribute.first; };
    FL_REQUIRE(std::any_of(specs.begin(), specs.end(), matches), "does not take '", attribute.first,
               "'");
  }
  return absl::OkStatus();
}

}  // namespace fedlane
