// Element-wise ops, with NumPy's broadcasting.
#include <algorithm>
#include <numbers>
#include <optional>

#include "executor/graph/formulas.h"
#include "executor/ops/families.h"
#include "executor/ops/rules.h"

namespace fedlane {
namespace {

using cpu::MapOp;
using GradientRule = std::function<Values(const Backprop&)>;

absl::StatusOr<Shape> BroadcastShape(const Types& types) {
  Shape result;
  for (const TensorType& type : types) {
    const Shape& shape = type.shape;
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      int64_t& extent = result[result.size() - shape.size() + axis];
      FL_REQUIRE(extent == shape[axis] || extent == 1 || shape[axis] == 1, "cannot broadcast ",
                 TypesText(types), " together");
      if (extent == 1) extent = shape[axis];
    }
  }
  return result;
}

// The kernel for each dtype that an op takes.
struct ByDType {
  std::optional<MapOp> floats, ints, bools;

  std::optional<MapOp> For(DType dtype) const {
    return dtype == DType::kFloat32 ? floats : dtype == DType::kInt32 ? ints : bools;
  }
};

// An op whose operands share one dtype, which is also the result's unless `result` says otherwise.
Op Map(std::string_view name, int inputs, ByDType kernels, GradientRule gradient = nullptr,
       std::optional<DType> result = std::nullopt) {
  return {.name = name,
          .inputs = inputs,
          .infer = [=](const OpCall& call) -> absl::StatusOr<Types> {
            const DType dtype = call.inputs[0].dtype;
            for (const TensorType& input : call.inputs) {
              FL_REQUIRE(input.dtype == dtype && kernels.For(dtype), "cannot take ",
                         TypesText(call.inputs));
            }
            FL_ASSIGN_OR_RETURN(Shape shape, BroadcastShape(call.inputs));
            return Types{{result.value_or(dtype), std::move(shape)}};
          },
          .gradient = std::move(gradient),
          .map = [=](const OpCall& call) { return *kernels.For(call.inputs[0].dtype); }};
}

// y = f(x), where `back` gives the gradient of x from g, that of y.
Op Unary(std::string_view name, MapOp kernel, Value (*back)(Value g, Value x, Value y)) {
  return Map(name, 1, {kernel}, [back](const Backprop& step) {
    return Values{back(step.gradients[0], step.inputs[0], step.outputs[0])};
  });
}

// y = f(a, b), where `back` gives the gradients of a and b.
Op Binary(std::string_view name, ByDType kernels,
          Values (*back)(Value g, Value a, Value b, Value y)) {
  return Map(name, 2, kernels, [back](const Backprop& step) {
    return back(step.gradients[0], step.inputs[0], step.inputs[1], step.outputs[0]);
  });
}

// The gradient of an operand of a maximum or minimum. A tie splits it.
Value ShareOfExtreme(Value g, Value own, Value other, Value y) {
  return Mask(Equal(own, y), Select(Equal(own, other), g * 0.5, g));
}

Values ExtremeGradients(Value g, Value a, Value b, Value y) {
  return {ShareOfExtreme(g, a, b, y), ShareOfExtreme(g, b, a, y)};
}

Values PowerGradients(Value g, Value base, Value exponent, Value y) {
  const Value zero = ScalarLike(g, 0);
  const Value one = ScalarLike(g, 1);
  // The selects keep 0 * infinity out of the gradients of x^0 and 0^p, which are zero.
  const Value lowered = Select(Equal(exponent, zero), one, exponent - 1);
  const Value log_base = Apply("log", {Select(Equal(base, zero), one, base)});
  return {g * exponent * Apply("power", {base, lowered}), g * y * log_base};
}

bool IsScalarOne(Value value) {
  const Node* constant = ProducedBy(value, "constant");
  return constant != nullptr &&
         Get<Tensor>(constant->attributes, "value") == Tensor::Scalar(value.dtype(), 1);
}

Op Multiply() {
  Op op = Binary("multiply", {MapOp::kMultiply, MapOp::kMultiplyInt},
                 [](Value g, Value a, Value b, Value) { return Values{g * b, g * a}; });
  op.simplify = [](absl::Span<const Value> inputs, const Attributes&) {
    return IsScalarOne(inputs[0]) ? inputs[1] : IsScalarOne(inputs[1]) ? inputs[0] : Value{};
  };
  return op;
}

Op SelectOp() {
  return {.name = "select",
          .inputs = 3,
          .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
            const Types& in = call.inputs;
            FL_REQUIRE(in[0].dtype == DType::kBool && in[1].dtype == in[2].dtype, "cannot take ",
                       TypesText(in));
            FL_ASSIGN_OR_RETURN(Shape shape, BroadcastShape(in));
            return Types{{in[1].dtype, std::move(shape)}};
          },
          .gradient =
              [](const Backprop& step) {
                const Value g = step.gradients[0];
                const Value condition = step.inputs[0];
                return Values{{}, Mask(condition, g), Select(condition, ScalarLike(g, 0), g)};
              },
          .map = [](const OpCall&) { return MapOp::kSelect; }};
}

Op CastOp() {
  return {.name = "cast",
          .attributes = {{"dtype", AttributeKind::kText}},
          .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
            const auto& name = Get<std::string>(call.attributes, "dtype");
            const DType dtype = name == "float32" ? DType::kFloat32 : DType::kInt32;
            FL_REQUIRE((name == "float32" || name == "int32") && call.inputs[0].dtype != dtype,
                       "cannot turn ", call.inputs[0].Text(), " into ", name);
            return Types{{dtype, call.inputs[0].shape}};
          },
          .map =
              [](const OpCall& call) {
                if (call.inputs[0].dtype == DType::kFloat32) return MapOp::kFloatToInt;
                return call.outputs[0].dtype == DType::kFloat32 ? MapOp::kIntToFloat : MapOp::kCopy;
              }};
}

Op BroadcastOp() {
  return {.name = "broadcast_to",
          .attributes = {{"shape", AttributeKind::kInts}},
          .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
            const TensorType result{call.inputs[0].dtype, call.ints("shape")};
            FL_ASSIGN_OR_RETURN(const Shape shape, BroadcastShape({call.inputs[0], result}));
            FL_REQUIRE(shape == result.shape, "cannot broadcast ", call.inputs[0].Text(), " to ",
                       ShapeText(result.shape));
            return Types{result};
          },
          .gradient = [](const Backprop& step) { return step.gradients; },
          .simplify =
              [](absl::Span<const Value> inputs, const Attributes& attributes) {
                const Shape& shape = Get<Ints>(attributes, "shape");
                const bool same_size = ElementCount(shape) == inputs[0].type().elements();
                return same_size ? Reshape(inputs[0], shape) : Value{};
              },
          .map = [](const OpCall&) { return MapOp::kCopy; }};
}

std::vector<Op> UnaryOps() {
  return {
      Unary("negative", MapOp::kNegative, [](Value g, Value, Value) { return -g; }),
      Unary("abs", MapOp::kAbs, [](Value g, Value x, Value) { return g * Apply("sign", {x}); }),
      Unary("sqrt", MapOp::kSqrt, [](Value g, Value, Value y) { return g * 0.5 / y; }),
      Unary("exp", MapOp::kExp, [](Value g, Value, Value y) { return g * y; }),
      Unary("expm1", MapOp::kExpm1, [](Value g, Value x, Value) { return g * Apply("exp", {x}); }),
      Unary("log", MapOp::kLog, [](Value g, Value x, Value) { return g / x; }),
      Unary("log1p", MapOp::kLog1p, [](Value g, Value x, Value) { return g / (x + 1); }),
      Unary("tanh", MapOp::kTanh, [](Value g, Value, Value y) { return g * (1 - y * y); }),
      Unary("sigmoid", MapOp::kSigmoid, [](Value g, Value, Value y) { return g * y * (1 - y); }),
      Unary("erf", MapOp::kErf,
            [](Value g, Value x, Value) {
              return g * Apply("exp", {-(x * x)}) * (2 * std::numbers::inv_sqrtpi);
            }),
      Unary("sin", MapOp::kSin, [](Value g, Value x, Value) { return g * Apply("cos", {x}); }),
      Unary("cos", MapOp::kCos, [](Value g, Value x, Value) { return -g * Apply("sin", {x}); }),
      // From y, so that x need not be kept.
      Unary("relu", MapOp::kRelu,
            [](Value g, Value, Value y) { return Mask(Less(ScalarLike(y, 0), y), g); }),
      Map("sign", 1, {MapOp::kSign}),
      Map("floor", 1, {MapOp::kFloor}),
      Map("ceil", 1, {MapOp::kCeil}),
      Map("round", 1, {MapOp::kRound}),
  };
}

std::vector<Op> ArithmeticOps() {
  return {
      Binary("add", {MapOp::kAdd, MapOp::kAddInt},
             [](Value g, Value, Value, Value) { return Values{g, g}; }),
      Binary("subtract", {MapOp::kSubtract, MapOp::kSubtractInt},
             [](Value g, Value, Value, Value) { return Values{g, -g}; }),
      Multiply(),
      Binary("divide", {MapOp::kDivide},
             [](Value g, Value, Value b, Value y) { return Values{g / b, -(g / b) * y}; }),
      Binary("maximum", {MapOp::kMaximum, MapOp::kMaximumInt}, ExtremeGradients),
      Binary("minimum", {MapOp::kMinimum, MapOp::kMinimumInt}, ExtremeGradients),
      Binary("power", {MapOp::kPower}, PowerGradients),
      Binary("atan2", {MapOp::kAtan2},
             [](Value g, Value a, Value b, Value) {
               const Value scaled = g / (a * a + b * b);
               return Values{scaled * b, -scaled * a};
             }),
      Map("multiply_add", 3, {MapOp::kMultiplyAdd},
          [](const Backprop& step) {
            const Value g = step.gradients[0];
            return Values{g * step.inputs[1], g * step.inputs[0], g};
          }),
      Map("floor_divide", 2, {.ints = MapOp::kFloorDivideInt}),
  };
}

std::vector<Op> LogicOps() {
  return {
      Map("and", 2, {.ints = MapOp::kAnd, .bools = MapOp::kAnd}),
      Map("or", 2, {.ints = MapOp::kOr, .bools = MapOp::kOr}),
      Map("xor", 2, {.ints = MapOp::kXor, .bools = MapOp::kXor}),
      Map("is_finite", 1, {MapOp::kIsFinite}, nullptr, DType::kBool),
      Map("equal", 2, {MapOp::kEqual, MapOp::kEqualInt, MapOp::kEqualInt}, nullptr, DType::kBool),
      Map("less", 2, {MapOp::kLess, MapOp::kLessInt}, nullptr, DType::kBool),
      Map("less_equal", 2, {MapOp::kLessEqual, MapOp::kLessEqualInt}, nullptr, DType::kBool),
  };
}

}  // namespace

std::vector<Op> ElementwiseOps() {
  return Join<Op>({UnaryOps(), ArithmeticOps(), LogicOps(), {SelectOp(), CastOp(), BroadcastOp()}});
}

}  // namespace fedlane
