// The element-wise kernels. Vectors travel as floats whatever their elements are.
#ifndef FEDLANE_CPU_DISPATCH_TIER_MAP_H_
#define FEDLANE_CPU_DISPATCH_TIER_MAP_H_

#include <cstdint>

#include "cpu_dispatch/kernels.h"
#include "cpu_dispatch/tier/exponential.h"
#include "cpu_dispatch/tier/power.h"
#include "cpu_dispatch/tier/simd.h"
#include "cpu_dispatch/tier/trigonometry.h"

namespace fedlane::cpu::FEDLANE_TIER {

template <class Mask>
HWY_INLINE Floats AsBool(Mask mask) {
  return FromBits(hn::IfThenElseZero(hn::RebindMask(kInts, mask), Splat(1)));
}

HWY_INLINE Floats Sign(Floats x) {
  const Floats unit = hn::IfThenZeroElse(x == Splat(0.0f), hn::CopySign(Splat(1.0f), x));
  return hn::IfThenElse(hn::IsNaN(x), x, unit);
}

HWY_INLINE Ints FloatToInt(Floats x) {
  const auto too_large = hn::Ge(x, Splat(0x1p31f));
  const Floats safe = hn::IfThenZeroElse(hn::Or(too_large, hn::IsNaN(x)), x);
  return hn::IfThenElse(hn::RebindMask(kInts, too_large), Splat(INT32_MAX),
                        hn::ConvertTo(kInts, safe));
}

// No target divides integers in vectors.
HWY_INLINE Ints FloorDivide(Ints a, Ints b) {
  int32_t values[kLanes], divisors[kLanes];
  hn::StoreU(a, kInts, values);
  hn::StoreU(b, kInts, divisors);
  for (int i = 0; i < kLanes; ++i) {
    const int64_t value = values[i], divisor = divisors[i];
    if (divisor == 0) {
      values[i] = 0;
    } else {
      const bool rounded_up = value % divisor != 0 && (value < 0) != (divisor < 0);
      values[i] = static_cast<int32_t>(value / divisor - (rounded_up ? 1 : 0));
    }
  }
  return hn::LoadU(kInts, values);
}

// What each op does to one vector of each operand.
template <MapOp kOp>
struct Formula;

#define FEDLANE_FORMULA(op, parameters, result)                  \
  template <>                                                    \
  struct Formula<MapOp::op> {                                    \
    static HWY_INLINE Floats Apply parameters { return result; } \
  }
#define FEDLANE_UNARY(op, result) FEDLANE_FORMULA(op, (Floats a), result)
#define FEDLANE_BINARY(op, result) FEDLANE_FORMULA(op, (Floats a, Floats b), result)
#define FEDLANE_TERNARY(op, result) FEDLANE_FORMULA(op, (Floats a, Floats b, Floats c), result)

FEDLANE_UNARY(kCopy, a);
FEDLANE_TERNARY(kSelect, hn::IfThenElse(hn::RebindMask(kFloats, BitsOf(a) == Splat(0)), c, b));
FEDLANE_UNARY(kNegative, hn::Neg(a));
FEDLANE_UNARY(kAbs, hn::Abs(a));
FEDLANE_UNARY(kSign, Sign(a));
// Highway's scalar target loses the sign of zero.
FEDLANE_UNARY(kFloor, hn::CopySign(hn::Floor(a), a));
FEDLANE_UNARY(kCeil, hn::CopySign(hn::Ceil(a), a));
FEDLANE_UNARY(kRound, hn::CopySign(hn::Round(a), a));
FEDLANE_UNARY(kSqrt, hn::Sqrt(a));
FEDLANE_UNARY(kExp, Exp(a));
FEDLANE_UNARY(kExpm1, Expm1(a));
FEDLANE_UNARY(kLog, Log(a));
FEDLANE_UNARY(kLog1p, Log1p(a));
FEDLANE_UNARY(kTanh, Tanh(a));
FEDLANE_UNARY(kSigmoid, Sigmoid(a));
FEDLANE_UNARY(kErf, Erf(a));
FEDLANE_UNARY(kSin, Sin(a));
FEDLANE_UNARY(kCos, Cos(a));
FEDLANE_UNARY(kRelu, Relu(a));
FEDLANE_BINARY(kAdd, a + b);
FEDLANE_BINARY(kSubtract, a - b);
FEDLANE_BINARY(kMultiply, hn::Mul(a, b));
FEDLANE_BINARY(kDivide, a / b);
FEDLANE_BINARY(kMaximum, Maximum(a, b));
FEDLANE_BINARY(kMinimum, Minimum(a, b));
FEDLANE_BINARY(kPower, Power(a, b));
FEDLANE_BINARY(kAtan2, Atan2(a, b));
FEDLANE_TERNARY(kMultiplyAdd, Fma(a, b, c));
FEDLANE_TERNARY(kMoveTowards, Fma(a, b - c, c));
FEDLANE_TERNARY(kDivideByRoot, a / (hn::Sqrt(b) + c));
FEDLANE_TERNARY(kKeepWhereLess, hn::IfThenElseZero(a < b, c));
FEDLANE_UNARY(kIsFinite, AsBool(hn::Abs(a) < Splat(kInfinity)));
FEDLANE_BINARY(kEqual, AsBool(a == b));
FEDLANE_BINARY(kLess, AsBool(a < b));
FEDLANE_BINARY(kLessEqual, AsBool(a <= b));
FEDLANE_BINARY(kAddInt, FromBits(BitsOf(a) + BitsOf(b)));
FEDLANE_BINARY(kSubtractInt, FromBits(BitsOf(a) - BitsOf(b)));
FEDLANE_BINARY(kMultiplyInt, FromBits(BitsOf(a) * BitsOf(b)));
FEDLANE_BINARY(kFloorDivideInt, FromBits(FloorDivide(BitsOf(a), BitsOf(b))));
FEDLANE_BINARY(kMaximumInt, FromBits(hn::Max(BitsOf(a), BitsOf(b))));
FEDLANE_BINARY(kMinimumInt, FromBits(hn::Min(BitsOf(a), BitsOf(b))));
FEDLANE_BINARY(kAnd, hn::And(a, b));
FEDLANE_BINARY(kOr, hn::Or(a, b));
FEDLANE_BINARY(kXor, hn::Xor(a, b));
FEDLANE_BINARY(kEqualInt, AsBool(BitsOf(a) == BitsOf(b)));
FEDLANE_BINARY(kLessInt, AsBool(BitsOf(a) < BitsOf(b)));
FEDLANE_BINARY(kLessEqualInt, AsBool(hn::Not(BitsOf(b) < BitsOf(a))));
FEDLANE_UNARY(kIntToFloat, hn::ConvertTo(kFloats, BitsOf(a)));
FEDLANE_UNARY(kFloatToInt, FromBits(FloatToInt(a)));

#undef FEDLANE_TERNARY
#undef FEDLANE_BINARY
#undef FEDLANE_UNARY
#undef FEDLANE_FORMULA

struct ArraySource {
  const float* data;
  HWY_INLINE Floats Whole(int64_t i) const { return hn::LoadU(kFloats, data + i); }
  HWY_INLINE Floats First(int64_t i, int64_t count) const {
    return LoadFirst(kFloats, data + i, count);
  }
};

struct ScalarSource {
  Floats value;
  HWY_INLINE Floats Whole(int64_t /*i*/) const { return value; }
  HWY_INLINE Floats First(int64_t /*i*/, int64_t /*count*/) const { return value; }
};

// Binds the operands one by one, so that each mix of arrays and scalars gets a loop of its own.
template <class Op, class... Sources>
HWY_INLINE void BindAndMap(const MapOperand* operands, float* out, int64_t count,
                           Sources... sources) {
  if constexpr (requires { Op::Apply(sources.Whole(0)...); }) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      hn::StoreU(Op::Apply(sources.Whole(i)...), kFloats, out + i);
    }
    if (kLanes > 1 && i < count) {
      StoreFirst(Op::Apply(sources.First(i, count - i)...), kFloats, out + i, count - i);
    }
  } else if (operands->is_scalar) {
    float value = 0;
    __builtin_memcpy(&value, operands->data, sizeof(value));
    BindAndMap<Op>(operands + 1, out, count, sources..., ScalarSource{Splat(value)});
  } else {
    const ArraySource array{static_cast<const float*>(operands->data)};
    BindAndMap<Op>(operands + 1, out, count, sources..., array);
  }
}

template <MapOp kOp>
void Map(const MapOperand* operands, void* out, int64_t count) {
  if (count > 0) BindAndMap<Formula<kOp>>(operands, static_cast<float*>(out), count);
}

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_MAP_H_
