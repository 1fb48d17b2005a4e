#include "executor/tensor.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_join.h"
#include "executor/status_macros.h"

namespace fedlane {

int64_t ElementCount(absl::Span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

std::string ShapeText(absl::Span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

std::string TensorType::Text() const {
  constexpr const char* kNames[] = {"float32", "int32", "bool"};
  return absl::StrCat(kNames[static_cast<int>(dtype)], ShapeText(shape));
}

std::string TypesText(absl::Span<const TensorType> types) {
  const auto append = [](std::string* text, const TensorType& type) { *text += type.Text(); };
  return absl::StrCat("(", absl::StrJoin(types, ", ", append), ")");
}

absl::Status TensorType::Validate() const {
  FL_REQUIRE(rank() <= kMaxRank, "a tensor has ", rank(), " dimensions; the limit is ", kMaxRank);
  // Zeros count as ones, so that no product of some of the dimensions can overflow either.
  int64_t count = 1;
  for (const int64_t extent : shape) {
    FL_REQUIRE(extent >= 0, Text(), " has a negative dimension");
    FL_REQUIRE(extent <= kMaxElements / count, Text(), " exceeds the limit of ", kMaxElements,
               " elements in one tensor");
    count *= std::max<int64_t>(extent, 1);
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Tensor::Allocate(TensorType type) {
  FL_RETURN_IF_ERROR(type.Validate());
  FL_ASSIGN_OR_RETURN(Buffer buffer, Buffer::Allocate(type.bytes()));
  Tensor tensor;
  tensor.type_ = std::move(type);
  tensor.buffer_ = std::make_shared<const Buffer>(std::move(buffer));
  return tensor;
}

Tensor Tensor::Scalar(DType dtype, double value) {
  Tensor tensor = Allocate({dtype, {}}).value();
  if (dtype == DType::kFloat32) {
    tensor.elements<float>()[0] = static_cast<float>(value);
  } else {
    tensor.elements<int32_t>()[0] = static_cast<int32_t>(value);
  }
  return tensor;
}

bool Tensor::operator==(const Tensor& other) const {
  return type_ == other.type_ &&
         (buffer_ == other.buffer_ || std::memcmp(data(), other.data(), type_.bytes()) == 0);
}

}  // namespace fedlane
