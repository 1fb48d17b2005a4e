// Ops as C++ expressions, for gradients and algorithms. A number takes the other operand's dtype.
#ifndef FEDLANE_EXECUTOR_GRAPH_FORMULAS_H_
#define FEDLANE_EXECUTOR_GRAPH_FORMULAS_H_

#include <string_view>
#include <utility>

#include "executor/graph/builder.h"

namespace fedlane {

// The first output of `op`, which has at least one input.
Value Apply(std::string_view op, absl::Span<const Value> inputs, Attributes attributes = {});

Value Constant(GraphBuilder& builder, Tensor tensor);
Value Fill(GraphBuilder& builder, const TensorType& type, double value);
// A scalar of the dtype of `like`, in its graph.
Value ScalarLike(Value like, double value);
Value ZerosLike(Value like);

Value operator-(Value x);
Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
Value operator/(Value a, Value b);
Value operator+(Value a, double b);
Value operator-(Value a, double b);
Value operator-(double a, Value b);
Value operator*(Value a, double b);

// a * b + c, rounded once.
Value MultiplyAdd(Value a, Value b, Value c);
Value Less(Value a, Value b);
Value Equal(Value a, Value b);
Value Select(Value condition, Value if_true, Value if_false);
// `x` where `condition` holds, else zero.
Value Mask(Value condition, Value x);

// These return `x` itself where there is nothing to do. A cast to bool tests for nonzero.
Value Cast(Value x, DType dtype);
Value Reshape(Value x, Shape shape);
Value BroadcastTo(Value x, Shape shape);
Value Transpose(Value x, Ints permutation);
Value ReduceSum(Value x, Ints axes);

// The sum of all elements.
Value Total(Value x);
// Sums over the axes along which `shape` would be broadcast to that of `x`.
Value SumToShape(Value x, const Shape& shape);
// `size` positions along `axis`.
Value SliceAxis(Value x, int64_t axis, int64_t start, int64_t size, int64_t step = 1);
Value Matmul(Value a, Value b, bool transpose_a = false, bool transpose_b = false);

// 0, 1, ..., count - 1.
Ints Iota(int64_t count);

// The lists end to end.
template <typename T>
std::vector<T> Join(std::initializer_list<std::vector<T>> lists) {
  std::vector<T> joined;
  for (const std::vector<T>& list : lists) joined.insert(joined.end(), list.begin(), list.end());
  return joined;
}

// Takes a list apart from the front; the inverse of Join.
template <typename T>
class ListReader {
 public:
  explicit ListReader(std::vector<T> list) : list_(std::move(list)) {}

  T Next() { return list_[position_++]; }
  std::vector<T> Next(size_t count) {
    position_ += count;
    return {list_.begin() + position_ - count, list_.begin() + position_};
  }
  std::vector<T> Rest() { return Next(list_.size() - position_); }

 private:
  std::vector<T> list_;
  size_t position_ = 0;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_GRAPH_FORMULAS_H_
