// Exponentials, logarithms and the functions built on them, within 3 ulp for every float.
//
// The coefficients are minimax fits over the stated intervals. Only operations that IEEE 754
// defines exactly are used, so the results do not depend on the target.
#ifndef FEDLANE_CPU_DISPATCH_TIER_EXPONENTIAL_H_
#define FEDLANE_CPU_DISPATCH_TIER_EXPONENTIAL_H_

#include <cstdint>

#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {

// Adding this rounds a float below 2^22 to a whole number, which appears in the sum's low bits.
inline constexpr float kRoundingShift = 0x1.8p23f;
inline constexpr float kLn2High = 0x1.62e43p-1f;
inline constexpr float kLn2Low = -0x1.05c61p-29f;

// Coefficients go from the constant term upwards.
template <class... Higher>
HWY_INLINE Floats Polynomial([[maybe_unused]] Floats x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return Splat(lowest);
  } else {
    return Fma(Polynomial(x, higher...), x, Splat(lowest));
  }
}

// Keeps a NaN.
HWY_INLINE Floats Clamp(Floats x, float low, float high) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return hn::Min(Splat(high), hn::Max(Splat(low), x));
#else
  return Minimum(Maximum(x, Splat(low)), Splat(high));
#endif
}

// For n in [-126, 127].
HWY_INLINE Floats PowerOfTwo(Ints n) { return FromBits(hn::ShiftLeft<23>(n + Splat(127))); }

// exp(x) = 2^exponent (1 + excess)
struct ExpParts {
  Ints exponent;
  Floats excess;
};

HWY_INLINE ExpParts SplitExp(Floats x) {
  const Floats shifted = Fma(x, Splat(1.442695041f), Splat(kRoundingShift));
  const Floats n = shifted - Splat(kRoundingShift);
  const Floats r = Fma(n, Splat(-kLn2Low), Fma(n, Splat(-kLn2High), x));
  // (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
  const Floats tail =
      Polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366265f, 0.0013870675f);
  return {BitsOf(shifted) - BitsOf(Splat(kRoundingShift)), Fma(r * r, tail, r)};
}

HWY_INLINE Floats Exp(Floats x) {
  const auto [exponent, excess] = SplitExp(Clamp(x, -104, 89));
  // Scaling in two steps lets the result overflow and underflow by itself.
  const Ints half = hn::ShiftRight<1>(exponent);
  const Floats scale = PowerOfTwo(half);
  return Fma(excess, scale, scale) * PowerOfTwo(exponent - half);
}

HWY_INLINE Floats Expm1(Floats x) {
  const auto [exponent, excess] = SplitExp(Clamp(x, -20, 89));
  const Ints finite = hn::Min(exponent, Splat(127));
  const Floats scale = PowerOfTwo(finite);
  return hn::CopySign(Fma(excess, scale, scale - Splat(1.0f)) * PowerOfTwo(exponent - finite), x);
}

HWY_INLINE Floats Tanh(Floats x) {
  const Floats size = hn::Abs(x);
  const auto [exponent, excess] = SplitExp(Clamp(size + size, 0, 20));
  const Floats scale = PowerOfTwo(exponent);
  const Floats expm1 = Fma(excess, scale, scale - Splat(1.0f));
  return hn::CopySign(expm1 / (expm1 + Splat(2.0f)), x);
}

HWY_INLINE Floats Sigmoid(Floats x) {
  const Floats one = Splat(1.0f);
  const Floats small = Exp(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < Splat(0.0f), small, one) / (one + small);
}

HWY_INLINE Floats Erf(Floats x) {
  const Floats one = Splat(1.0f);
  const Floats size = Clamp(hn::Abs(x), 0, 4);
  // erf(x) / x - 1 for x^2 <= 1
  const Floats excess = Polynomial(size * size, 0.12837917f, -0.37612626f, 0.11283579f,
                                   -0.026853347f, 0.005187162f, -0.0007997853f, 7.806903e-05f);
  // log(1 - erf(x)) for x - 1 in [0, 3]
  const Floats log_tail = Polynomial(size - one, -1.8496056f, -2.6389627f, -0.8431724f,
                                     -0.041262165f, 0.009452441f, -0.0014806809f, 8.992557e-05f);
  return hn::CopySign(hn::IfThenElse(size < one, Fma(size, excess, size), one - Exp(log_tail)), x);
}

// x = 2^exponent mantissa, with the mantissa in [sqrt(1/2), sqrt(2)).
struct LogParts {
  Floats exponent;
  Floats mantissa;
};

// For a positive, finite x.
HWY_INLINE LogParts SplitLog(Floats x) {
  const Ints exponent = hn::ShiftRight<23>(BitsOf(x) - BitsOf(Splat(0.70710677f)));
  return {hn::ConvertTo(kFloats, exponent), FromBits(BitsOf(x) - hn::ShiftLeft<23>(exponent))};
}

// log(x) + correction, where the correction is far below the logarithm's size or x is 1.
HWY_INLINE Floats CorrectedLog(Floats x, Floats correction) {
  const auto [exponent, mantissa] = SplitLog(x);
  const Floats f = mantissa - Splat(1.0f);
  // (log(1 + f) - f) / f^2
  const Floats tail = Polynomial(f, -0.49999988f, 0.33333325f, -0.2500161f, 0.20002013f,
                                 -0.1660843f, 0.14180596f, -0.132475f, 0.12914729f, -0.0762317f);
  const Floats low = Fma(f * f, tail, Fma(exponent, Splat(kLn2Low), correction));
  Floats log = Fma(exponent, Splat(kLn2High), low + f);
  log = hn::IfThenElse(x < Splat(kInfinity), log, x);
  log = hn::IfThenElse(x == Splat(0.0f), Splat(-kInfinity), log);
  return hn::IfThenElse(x < Splat(0.0f), Splat(kNan), log);
}

HWY_INLINE Floats Log(Floats x) { return CorrectedLog(x, Splat(0.0f)); }

HWY_INLINE Floats Log1p(Floats x) {
  const Floats sum = x + Splat(1.0f);
  const Floats lost = x - (sum - Splat(1.0f));
  return hn::CopySign(CorrectedLog(sum, lost / sum), x);
}

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_EXPONENTIAL_H_
