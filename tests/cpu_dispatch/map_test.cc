#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "cpu_dispatch/kernels.h"
#include "tests/cpu_dispatch/tier_fixture.h"

namespace fedlane::cpu {
namespace {

using Operands = std::array<std::vector<float>, 3>;

int64_t Int(float bits) { return std::bit_cast<int32_t>(bits); }
float Wrap(int64_t value) { return std::bit_cast<float>(static_cast<int32_t>(value)); }

int Arity(MapOp op) {
  using enum MapOp;
  if (op == kSelect || (op >= kMultiplyAdd && op <= kKeepWhereLess)) return 3;
  return op <= kRelu || op == kIsFinite || op >= kIntToFloat ? 1 : 2;
}

// NaN unless the op is transcendental.
double Transcendental(MapOp op, double a, double b) {
  using enum MapOp;
  // clang-format off
  switch (op) {
    case kExp: return std::exp(a);
    case kExpm1: return std::expm1(a);
    case kLog: return std::log(a);
    case kLog1p: return std::log1p(a);
    case kTanh: return std::tanh(a);
    case kSigmoid: return 1 / (1 + std::exp(-a));
    case kErf: return std::erf(a);
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kPower: return std::pow(a, b);
    case kAtan2: return std::atan2(a, b);
    default: return kNan;
  }
  // clang-format on
}

bool IsTranscendental(MapOp op) { return !std::isnan(Transcendental(op, 1, 1)); }
bool TakesIntegers(MapOp op) { return op >= MapOp::kAddInt && op <= MapOp::kIntToFloat; }
bool GivesIntegers(MapOp op) { return op >= MapOp::kIsFinite && op != MapOp::kIntToFloat; }

float Exact(MapOp op, float a, float b, float c) {
  using enum MapOp;
  const int64_t i = Int(a), j = Int(b);
  // clang-format off
  switch (op) {
    case kCopy: return a;
    case kSelect: return i != 0 ? b : c;
    case kNegative: return -a;
    case kAbs: return std::abs(a);
    case kSign: return std::isnan(a) ? a : static_cast<float>((a > 0) - (a < 0));
    case kFloor: return std::floor(a);
    case kCeil: return std::ceil(a);
    case kRound: return std::nearbyint(a);
    case kSqrt: return std::sqrt(a);
    case kRelu: return a <= 0 ? 0 : a;
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kDivide: return a / b;
    case kMaximum: return std::isnan(a) || a > b ? a : b;
    case kMinimum: return std::isnan(a) || a < b ? a : b;
    case kMultiplyAdd: return std::fma(a, b, c);
    case kMoveTowards: return std::fma(a, b - c, c);
    case kDivideByRoot: return a / (std::sqrt(b) + c);
    case kKeepWhereLess: return a < b ? c : 0.0f;
    case kIsFinite: return Wrap(std::isfinite(a));
    case kEqual: return Wrap(a == b);
    case kLess: return Wrap(a < b);
    case kLessEqual: return Wrap(a <= b);
    case kAddInt: return Wrap(i + j);
    case kSubtractInt: return Wrap(i - j);
    case kMultiplyInt: return Wrap(i * j);
    case kFloorDivideInt:
      return Wrap(j == 0 ? 0 : std::llround(std::floor(static_cast<double>(i) / j)));
    case kMaximumInt: return Wrap(std::max(i, j));
    case kMinimumInt: return Wrap(std::min(i, j));
    case kAnd: return Wrap(i & j);
    case kOr: return Wrap(i | j);
    case kXor: return Wrap(i ^ j);
    case kEqualInt: return Wrap(i == j);
    case kLessInt: return Wrap(i < j);
    case kLessEqualInt: return Wrap(i <= j);
    case kIntToFloat: return static_cast<float>(i);
    case kFloatToInt:
      return Wrap(std::isnan(a) ? 0 : static_cast<int64_t>(std::clamp<double>(a, INT32_MIN, INT32_MAX)));
    default: ADD_FAILURE() << "no reference for op " << static_cast<int>(op); return 0;
  }
  // clang-format on
}

bool WithinThreeUlp(float actual, double expected) {
  const auto rounded = static_cast<float>(expected);
  if (!std::isfinite(rounded) || rounded == 0) return Same(actual, rounded);
  return std::abs(actual - expected) <= 3 * std::ldexp(1.0, std::ilogb(expected) - 23);
}

bool IsRight(MapOp op, float a, float b, float c, float actual) {
  if (IsTranscendental(op)) return WithinThreeUlp(actual, Transcendental(op, a, b));
  const float expected = Exact(op, a, b, c);
  const bool keeps_payload =
      GivesIntegers(op) || op <= MapOp::kSelect || op == MapOp::kMaximum || op == MapOp::kMinimum;
  return keeps_payload ? Bits(actual) == Bits(expected) : Same(actual, expected);
}

std::vector<MapOp> AllOps() {
  std::vector<MapOp> ops(static_cast<int>(MapOp::kCount));
  for (size_t i = 0; i < ops.size(); ++i) ops[i] = static_cast<MapOp>(i);
  return ops;
}

std::vector<float> SpecialValues(MapOp op) {
  if (TakesIntegers(op)) {
    return {Wrap(0), Wrap(1),         Wrap(-1),        Wrap(2),       Wrap(-7),
            Wrap(7), Wrap(INT32_MIN), Wrap(INT32_MAX), Wrap(16777217)};
  }
  std::vector<float> values;
  for (const float value : {0.0f,    kSmallest,      1e-20f,   0.49999997f, 0.5f,       0.99999994f,
                            1.0f,    1.0000001f,     1.5f,     1.5707964f,  2.0f,       2.5f,
                            3.0f,    3.1415927f,     17.0f,    87.3f,       88.72f,     88.73f,
                            104.0f,  200.0f,         32768.0f, 8388607.5f,  8388609.0f, 0x1p24f,
                            0x1p31f, 0x1.f37c8ap95f, kLargest, kInf,        kNan}) {
    values.insert(values.end(), {value, -value});
  }
  return values;
}

class MapTest : public TierTest {
 protected:
  std::vector<float> Apply(MapOp op, const Operands& operands) {
    const MapOperand arrays[] = {
        {operands[0].data(), false}, {operands[1].data(), false}, {operands[2].data(), false}};
    std::vector<float> out(operands[0].size(), kSentinel);
    kernels().map[static_cast<int>(op)](arrays, out.data(), out.size());
    return out;
  }

  void Check(MapOp op, const Operands& operands) {
    const auto& [a, b, c] = operands;
    const std::vector<float> out = Apply(op, operands);
    for (size_t i = 0; i < out.size(); ++i) {
      if (!IsRight(op, a[i], b[i], c[i], out[i])) {
        FAIL() << "op " << static_cast<int>(op) << " of " << std::hexfloat << a[i] << ", " << b[i]
               << ", " << c[i] << " gave " << out[i];
      }
    }
  }

  Operands Uniform(int64_t count, float limit) {
    return {inputs_.Uniform(count, limit), inputs_.Uniform(count, limit),
            inputs_.Uniform(count, limit)};
  }

  // But for denormals, which libm does not expect to be flushed, and signalling NaNs.
  std::vector<float> AnyFloats(int64_t count) {
    std::vector<float> values = inputs_.AnyBits<float>(count);
    std::ranges::replace_if(values, [](float value) { return !std::isnormal(value); }, 1.0f);
    return values;
  }
};

TEST_P(MapTest, EveryPairOfSpecialValues) {
  for (const MapOp op : AllOps()) {
    const std::vector<float> values = SpecialValues(op);
    Operands operands;
    for (const float a : values) {
      for (const float b : values) {
        operands[0].push_back(a);
        operands[1].push_back(b);
        operands[2].push_back(values[inputs_.Between(0, values.size() - 1)]);
      }
    }
    Check(op, operands);
  }
}

TEST_P(MapTest, ValuesOfEveryMagnitude) {
  constexpr int kCount = 4001;
  for (const MapOp op : AllOps()) {
    Check(op, {AnyFloats(kCount), AnyFloats(kCount), AnyFloats(kCount)});
    for (const float limit : {1.0f, 5.0f, 100.0f, 1e5f}) Check(op, Uniform(kCount, limit));
  }
}

TEST_P(MapTest, ScalarsTailsAndAliasingChangeNothing) {
  for (const MapOp op : AllOps()) {
    for (const int64_t count : {0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 15, 16, 17, 47}) {
      Operands operands = Uniform(count, 3);
      std::array<std::optional<Fenced<float>>, 3> arrays;
      std::vector<MapOperand> described(Arity(op));
      const Fenced<float> apart(count, kSentinel);
      const Fenced<float>* out = &apart;
      for (int i = 0; i < Arity(op); ++i) {
        if (op == MapOp::kSelect && i == 0) {
          for (float& condition : operands[0]) condition = Wrap(condition > 0);
        }
        const bool scalar = count > 0 && inputs_.Between(0, 2) == 0;
        if (scalar) operands[i].assign(count, float{operands[i][0]});
        arrays[i].emplace(scalar ? std::vector<float>{operands[i][0]} : operands[i]);
        described[i] = {arrays[i]->data(), scalar};
        if (!scalar && inputs_.Between(0, 2) == 0) out = &*arrays[i];
      }
      kernels().map[static_cast<int>(op)](described.data(), out->data(), count);
      EXPECT_TRUE(AllSame(out->values(), Apply(op, operands)))
          << "op " << static_cast<int>(op) << ", count " << count;
    }
  }
}

TEST_P(MapTest, PowersThatAFloatHoldsAreExact) {
  const std::vector<float> bases = {2, 2, -2, -3, -3, 10, 9, 0.25f, 4095, 0.9f};
  const std::vector<float> exponents = {127, -126, 5, 2, 15, 10, 0.5f, -1.5f, 2, 1};
  EXPECT_TRUE(AllSame(Apply(MapOp::kPower, {bases, exponents, {}}),
                      {0x1p127f, 0x1p-126f, -32, 9, -14348907, 1e10f, 3, 8, 16769025, 0.9f}));
}

TEST_P(MapTest, PowersOfBasesNearOneStayAccurate) {
  Operands operands = Uniform(4001, 4000);
  for (float& base : operands[0]) base = (inputs_.Coin() ? 1 : -1) + base * 1e-5f;
  for (float& exponent : operands[1]) exponent = std::round(exponent);
  Check(MapOp::kPower, operands);
}

// Rounded first to double, this sum would land on a tie between two floats.
TEST_P(MapTest, MultiplyAddRoundsOnce) {
  EXPECT_TRUE(AllSame(Apply(MapOp::kMultiplyAdd, {{{4097}, {4097}, {0x1p-60f}}}), {16785410}));
}

FEDLANE_TEST_ON_EVERY_TIER(MapTest);

}  // namespace
}  // namespace fedlane::cpu
