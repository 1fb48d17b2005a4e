#include "executor/graph/formulas.h"

#include <numeric>

namespace fedlane {

Value Apply(std::string_view op, absl::Span<const Value> inputs, Attributes attributes) {
  return inputs[0].builder->Add(op, inputs, std::move(attributes))[0];
}

Value Constant(GraphBuilder& builder, Tensor tensor) {
  return builder.Add("constant", {}, {{"value", std::move(tensor)}})[0];
}

Value Fill(GraphBuilder& builder, const TensorType& type, double value) {
  return BroadcastTo(Constant(builder, Tensor::Scalar(type.dtype, value)), type.shape);
}

Value ScalarLike(Value like, double value) {
  return Fill(*like.builder, {like.dtype(), {}}, value);
}

Value ZerosLike(Value like) { return Fill(*like.builder, like.type(), 0); }

Value operator-(Value x) { return Apply("negative", {x}); }
Value operator+(Value a, Value b) { return Apply("add", {a, b}); }
Value operator-(Value a, Value b) { return Apply("subtract", {a, b}); }
Value operator*(Value a, Value b) { return Apply("multiply", {a, b}); }
Value operator/(Value a, Value b) { return Apply("divide", {a, b}); }
Value operator+(Value a, double b) { return a + ScalarLike(a, b); }
Value operator-(Value a, double b) { return a - ScalarLike(a, b); }
Value operator-(double a, Value b) { return ScalarLike(b, a) - b; }
Value operator*(Value a, double b) { return a * ScalarLike(a, b); }

Value MultiplyAdd(Value a, Value b, Value c) { return Apply("multiply_add", {a, b, c}); }
Value Less(Value a, Value b) { return Apply("less", {a, b}); }
Value Equal(Value a, Value b) { return Apply("equal", {a, b}); }

Value Select(Value condition, Value if_true, Value if_false) {
  return Apply("select", {condition, if_true, if_false});
}

Value Mask(Value condition, Value x) { return Select(condition, x, ScalarLike(x, 0)); }

Value Cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::kBool) {
    const Value is_zero = Equal(x, ScalarLike(x, 0));
    return Equal(is_zero, ScalarLike(is_zero, 0));
  }
  return Apply("cast", {x}, {{"dtype", dtype == DType::kFloat32 ? "float32" : "int32"}});
}

Value Reshape(Value x, Shape shape) {
  return x.shape() == shape ? x : Apply("reshape", {x}, {{"shape", std::move(shape)}});
}

Value BroadcastTo(Value x, Shape shape) {
  return x.shape() == shape ? x : Apply("broadcast_to", {x}, {{"shape", std::move(shape)}});
}

Value Transpose(Value x, Ints permutation) {
  if (permutation == Iota(x.type().rank())) return x;
  return Apply("transpose", {x}, {{"permutation", std::move(permutation)}});
}

Value ReduceSum(Value x, Ints axes) {
  return axes.empty() ? x : Apply("reduce_sum", {x}, {{"axes", std::move(axes)}});
}

Value Total(Value x) { return ReduceSum(x, Iota(x.type().rank())); }

Value SumToShape(Value x, const Shape& shape) {
  const Shape full = x.shape();
  const int64_t added = std::ssize(full) - std::ssize(shape);
  Ints axes;
  for (int64_t axis = 0; axis < std::ssize(full); ++axis) {
    if (full[axis] != (axis < added ? 1 : shape[axis - added])) axes.push_back(axis);
  }
  return Reshape(ReduceSum(x, std::move(axes)), shape);
}

Value SliceAxis(Value x, int64_t axis, int64_t start, int64_t size, int64_t step) {
  Ints sizes = x.shape();
  if (axis >= std::ssize(sizes)) return x.builder->Fail(absl::InternalError("no axis to slice"));
  Ints starts(sizes.size(), 0);
  Ints steps(sizes.size(), 1);
  starts[axis] = start;
  sizes[axis] = size;
  steps[axis] = step;
  return Apply("slice", {x}, {{"starts", starts}, {"steps", steps}, {"sizes", sizes}});
}

Value Matmul(Value a, Value b, bool transpose_a, bool transpose_b) {
  return Apply("matmul", {a, b},
               {{"transpose_a", int64_t{transpose_a}}, {"transpose_b", int64_t{transpose_b}}});
}

Ints Iota(int64_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

}  // namespace fedlane
