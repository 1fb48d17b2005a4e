#include "executor/ops/rules.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace fedlane {

AxisSplit SplitAt(absl::Span<const int64_t> shape, int64_t axis, int64_t axes) {
  return {ElementCount(shape.first(axis)), ElementCount(shape.subspan(axis, axes)),
          ElementCount(shape.subspan(axis + axes))};
}

absl::Status CheckAxis(const TensorType& type, int64_t axis) {
  FL_REQUIRE(axis >= 0 && axis < type.rank(), type.Text(), " has no axis ", axis);
  return absl::OkStatus();
}

absl::Status CheckDType(const TensorType& type, std::initializer_list<DType> allowed) {
  FL_REQUIRE(std::count(allowed.begin(), allowed.end(), type.dtype) > 0, "cannot take ",
             type.Text());
  return absl::OkStatus();
}

Ints Permute(const Ints& values, const Ints& permutation) {
  Ints result;
  for (const int64_t axis : permutation) result.push_back(values[axis]);
  return result;
}

Ints Inverse(const Ints& permutation) {
  Ints inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(inverse); ++i) inverse[permutation[i]] = i;
  return inverse;
}

bool SwapsLastAxes(Ints permutation) {
  if (permutation.size() < 2) return false;
  std::swap(permutation.back(), permutation[permutation.size() - 2]);
  return std::is_sorted(permutation.begin(), permutation.end());
}

absl::Status BadIndexError(const std::string& what, double value, int64_t limit) {
  const bool whole = value == std::floor(value);
  // The shortest text that reads back as the same number: 2.0000002 must not show as 2.
  char text[32] = {};
  if (whole && std::abs(value) <= kMaxElements + 1) {
    std::to_chars(text, text + sizeof(text) - 1, static_cast<int64_t>(value));
  } else {
    std::to_chars(text, text + sizeof(text) - 1, static_cast<float>(value));
  }
  return absl::OutOfRangeError(absl::StrCat(
      what, " ", text,
      whole ? absl::StrCat(" is outside [0, ", limit, ")") : " is not a whole number"));
}

const Node* ProducedBy(Value value, std::string_view op) {
  const Node* node = value.builder->Producer(value);
  return node != nullptr && node->op->name == op ? node : nullptr;
}

Value OperandOf(Value value, int index) {
  return {value.builder, value.builder->Producer(value)->inputs[index]};
}

}  // namespace fedlane
