#include "algorithms/parts.h"

#include "executor/status_macros.h"

namespace fedlane {

Values PartContext::ReadState(const std::vector<Variable>& variables) {
  Values values;
  for (const Variable& variable : variables) {
    state_.push_back({absl::StrCat(scope_, "/", variable.name), variable.type, variable.initial});
    values.push_back(round_.Input(state_.back().name, variable.type));
  }
  return values;
}

void PartContext::WriteState(const std::vector<Variable>& variables, const Values& values) {
  for (size_t i = 0; i < variables.size(); ++i) {
    round_.Output(absl::StrCat(scope_, "/", variables[i].name), values[i]);
  }
}

void PartContext::Measure(const std::string& name, Value value) {
  round_.Output(absl::StrCat("metrics/", scope_, "/", name), value);
}

absl::Status CheckPart(const PartSpec& spec, absl::Span<const AttributeSpec> options,
                       size_t children) {
  const absl::Status status = CheckAttributes(spec.options, options);
  FL_REQUIRE(status.ok(), spec.name, " ", status.message());
  FL_REQUIRE(spec.children.size() == children, spec.name, " wraps ", children, " parts, not ",
             spec.children.size());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Variable>> ReadHyperparameters(const PartSpec& spec,
                                                          const std::vector<std::string>& names) {
  std::vector<AttributeSpec> options;
  options.reserve(names.size());
  for (const std::string& name : names) options.push_back({name, AttributeKind::kReal});
  FL_RETURN_IF_ERROR(CheckPart(spec, options));
  std::vector<Variable> variables;
  variables.reserve(names.size());
  for (const std::string& name : names) {
    variables.push_back({name, {DType::kFloat32, {}}, Get<double>(spec.options, name)});
  }
  return variables;
}

std::vector<Variable> VariablesLike(const std::string& name, const Types& weights) {
  std::vector<Variable> variables;
  for (const TensorType& type : weights) {
    variables.push_back({absl::StrCat(name, "/", variables.size()), type});
  }
  return variables;
}

}  // namespace fedlane
