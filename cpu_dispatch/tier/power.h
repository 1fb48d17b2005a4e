// x^y, computed in double so that results a float can hold come out exactly.
#ifndef FEDLANE_CPU_DISPATCH_TIER_POWER_H_
#define FEDLANE_CPU_DISPATCH_TIER_POWER_H_

#include <cstdint>

#include "cpu_dispatch/tier/exponential.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {

using Doubles = Vector<double>;

// (2^exponent mantissa)^y, for finite arguments.
HWY_INLINE Doubles PowerOfParts(Doubles exponent, Doubles mantissa, Doubles y) {
  constexpr double kLn2 = 0.6931471805599453;
  const Doubles one = Splat(1.0);

  // log(m) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
  const Doubles s = (mantissa - one) / (mantissa + one);
  Doubles series = Splat(1.0 / 13);
  FEDLANE_UNROLL
  for (int n = 11; n > 0; n -= 2) series = hn::MulAdd(series, s * s, Splat(1.0 / n));
  const Doubles log2 = hn::MulAdd(s * Splat(2 / kLn2), series, exponent);

  const Doubles t = hn::Min(hn::Max(y * log2, Splat(-200.0)), Splat(200.0));
  // Leaves round(t), biased as an exponent, in the low bits.
  const Doubles shift = Splat(0x1.8p52 + 1023);
  const Doubles shifted = t + shift;
  const Doubles r = (t - (shifted - shift)) * Splat(kLn2);
  double coefficient = 1.0 / 362880;
  Doubles exp = Splat(coefficient);
  FEDLANE_UNROLL
  for (int n = 9; n > 0; --n) {
    coefficient *= n;
    exp = hn::MulAdd(exp, r, Splat(coefficient));
  }
  return exp * hn::BitCast(Tag<double>(), hn::ShiftLeft<52>(hn::BitCast(Tag<uint64_t>(), shifted)));
}

// For a positive, finite x and a finite y.
HWY_INLINE Floats PositivePower(Floats x, Floats y) {
  const LogParts parts = SplitLog(x);
#if HWY_TARGET == HWY_SCALAR
  const Doubles power = PowerOfParts(Splat<double>(parts.exponent.raw),
                                     Splat<double>(parts.mantissa.raw), Splat<double>(y.raw));
  return Splat(static_cast<float>(power.raw));
#else
  const hn::Half<Tag<float> > half;
  const auto power_of_half = [&](auto pick) FEDLANE_INLINE_LAMBDA {
    const Tag<double> wide;
    return hn::DemoteTo(half, PowerOfParts(hn::PromoteTo(wide, pick(parts.exponent)),
                                           hn::PromoteTo(wide, pick(parts.mantissa)),
                                           hn::PromoteTo(wide, pick(y))));
  };
  return hn::Combine(kFloats, power_of_half([&](Floats v) { return hn::UpperHalf(half, v); }),
                     power_of_half([&](Floats v) { return hn::LowerHalf(half, v); }));
#endif
}

// The special cases are those of C's pow.
HWY_INLINE Floats Power(Floats x, Floats y) {
  const Floats zero = Splat(0.0f), one = Splat(1.0f), infinity = Splat(kInfinity);
  const Floats size = hn::Abs(x);
  // A huge exponent behaves as an infinite one does, without 0 * infinity at |x| = 1.
  Floats power = PositivePower(size, Clamp(y, -0x1p100f, 0x1p100f));
  power = hn::IfThenElse(size == zero, hn::IfThenElseZero(y < zero, infinity), power);
  power = hn::IfThenElse(size == infinity, hn::IfThenElseZero(y > zero, infinity), power);

  const auto whole = hn::Floor(y) == y;
  const Floats half_y = y * Splat(0.5f);
  const auto odd = hn::And(whole, hn::Floor(half_y) < half_y);
  power = hn::IfThenElse(odd, hn::CopySign(power, x), power);

  const auto no_real_root = hn::AndNot(whole, hn::And(x < zero, size < infinity));
  const auto undefined = hn::Or(no_real_root, hn::Or(hn::IsNaN(x), hn::IsNaN(y)));
  power = hn::IfThenElse(undefined, Splat(kNan), power);
  return hn::IfThenElse(hn::Or(x == one, y == zero), one, power);
}

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_POWER_H_
