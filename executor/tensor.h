#ifndef FEDLANE_EXECUTOR_TENSOR_H_
#define FEDLANE_EXECUTOR_TENSOR_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "executor/buffer.h"

namespace fedlane {

// Every element takes four bytes, so ops that only move data need not know its type. A bool is an
// int32 that is 0 or 1.
enum class DType { kFloat32, kInt32, kBool };
inline constexpr int64_t kElementBytes = 4;

inline constexpr int64_t kLineElements = kAlignment / kElementBytes;

inline constexpr int kMaxRank = 12;
// Every position in a tensor fits an int32.
inline constexpr int64_t kMaxElements = (int64_t{1} << 31) - 1;

using Shape = std::vector<int64_t>;

int64_t ElementCount(absl::Span<const int64_t> shape);
std::string ShapeText(absl::Span<const int64_t> shape);

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t elements() const { return ElementCount(shape); }
  int64_t bytes() const { return elements() * kElementBytes; }
  // As "float32[10,784]".
  std::string Text() const;
  // Fails for a negative dimension, or beyond kMaxRank or kMaxElements. Call it before any of the
  // above on a type that came from outside.
  absl::Status Validate() const;

  bool operator==(const TensorType&) const = default;
};

// As "(float32[10,784], int32[10])".
std::string TypesText(absl::Span<const TensorType> types);

// A row-major array. Copies share their elements, so write only to one that you just allocated.
class Tensor {
 public:
  Tensor() = default;

  // Validates `type`. The elements are uninitialised.
  static absl::StatusOr<Tensor> Allocate(TensorType type);
  // `value`, converted to `dtype`.
  static Tensor Scalar(DType dtype, double value);

  const TensorType& type() const { return type_; }
  std::byte* data() const { return buffer_->data(); }

  template <typename T>
  absl::Span<T> elements() const {
    return {reinterpret_cast<T*>(data()), static_cast<size_t>(type_.elements())};
  }

  // The same type and bits.
  bool operator==(const Tensor& other) const;

 private:
  TensorType type_;
  std::shared_ptr<const Buffer> buffer_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_TENSOR_H_
