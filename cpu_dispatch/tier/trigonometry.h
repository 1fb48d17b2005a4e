// Sine, cosine and arc tangent, within 3 ulp for every float.
#ifndef FEDLANE_CPU_DISPATCH_TIER_TRIGONOMETRY_H_
#define FEDLANE_CPU_DISPATCH_TIER_TRIGONOMETRY_H_

#include <cstdint>

#include "cpu_dispatch/tier/exponential.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {

// Their sum is pi / 2 to 72 bits.
inline constexpr float kHalfPi[] = {0x1.921fb6p+0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f};
// From here on, that is too few.
inline constexpr float kLargeAngle = 0x1p15f;

// Writes a finite angle of at least kLargeAngle as quadrant * pi / 2 + rest, modulo 2 pi. This is
// Payne and Hanek's method: of 2 / pi, only the bits near the angle's own scale matter.
inline void ReduceLargeAngle(float angle, int32_t& quadrant, float& rest) {
  using Wide = __uint128_t;
  // The binary point follows the first word.
  static constexpr uint64_t kTwoOverPi[] = {0, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0,
                                            0xdb6295993c439041, 0xfe5163abdebbc561};
  const auto bits = __builtin_bit_cast(uint32_t, angle);
  const uint32_t mantissa = (bits & 0x7fffff) | 0x800000;
  const int first_bit = static_cast<int>(bits >> 23) - 150 + 62;
  const uint64_t* words = kTwoOverPi + first_bit / 64;
  const int shift = first_bit % 64;
  const Wide window = (Wide{words[0]} << 64 | words[1]) << shift | Wide{words[2]} << shift >> 64;
  // Quadrants, with 62 bits after the point.
  const auto turned = static_cast<uint64_t>(window * mantissa >> 64);
  quadrant = static_cast<int32_t>((turned + (uint64_t{1} << 61)) >> 62);
  const auto fraction = static_cast<double>(static_cast<int64_t>(turned << 2));
  rest = static_cast<float>(fraction * (0x1p-64 * 1.5707963267948966));
}

// sin(angle + quadrants * pi / 2), for an angle that is not negative.
HWY_INLINE Floats ShiftedSine(Floats angle, int32_t quadrants) {
  const Floats shifted = Fma(angle, Splat(0.63661977f), Splat(kRoundingShift));
  const Floats n = shifted - Splat(kRoundingShift);
  Ints quadrant = BitsOf(shifted);
  Floats r = angle;
  FEDLANE_UNROLL
  for (const float part : kHalfPi) r = Fma(n, Splat(-part), r);

  if (HWY_UNLIKELY(!hn::AllFalse(kFloats, hn::Ge(angle, Splat(kLargeAngle))))) {
    float angles[kLanes], rests[kLanes];
    int32_t lane_quadrants[kLanes];
    hn::StoreU(angle, kFloats, angles);
    hn::StoreU(r, kFloats, rests);
    hn::StoreU(quadrant, kInts, lane_quadrants);
    for (int i = 0; i < kLanes; ++i) {
      if (angles[i] >= kLargeAngle && angles[i] < kInfinity) {
        ReduceLargeAngle(angles[i], lane_quadrants[i], rests[i]);
      }
    }
    r = hn::LoadU(kFloats, rests);
    quadrant = hn::LoadU(kInts, lane_quadrants);
  }

  // Minimax fits for |r| <= pi / 4.
  const Floats z = r * r;
  const Floats sine = Fma(r * z, Polynomial(z, -0.16666654f, 0.008332102f, -0.00019506796f), r);
  const Floats cosine = Polynomial(z, 1.0f, -0.5f, 0.041666646f, -0.0013887301f, 2.4430665e-05f);
  quadrant = quadrant + Splat(quadrants);
  const auto odd = hn::RebindMask(kFloats, hn::TestBit(quadrant, Splat(1)));
  const Floats sign = FromBits(hn::ShiftLeft<30>(quadrant & Splat(2)));
  return hn::Xor(hn::IfThenElse(odd, cosine, sine), sign);
}

HWY_INLINE Floats Sin(Floats x) {
  return hn::Xor(ShiftedSine(hn::Abs(x), 0), hn::And(x, hn::SignBit(kFloats)));
}

HWY_INLINE Floats Cos(Floats x) { return ShiftedSine(hn::Abs(x), 1); }

HWY_INLINE Floats Atan2(Floats y, Floats x) {
  const Floats height = hn::Abs(y), width = hn::Abs(x);
  const auto steep = height > width;
  Floats t = hn::IfThenElse(steep, width, height) / hn::IfThenElse(steep, height, width);
  // Two infinities, or two zeros.
  t = hn::IfThenElse(height == width, hn::IfThenElseZero(width > Splat(0.0f), Splat(1.0f)), t);

  // A minimax fit of (atan(t) - t) / t^3 for t <= 1.
  const Floats z = t * t;
  const Floats tail = Polynomial(z, -0.33333153f, 0.19993769f, -0.14211024f, 0.10665893f,
                                 -0.075519934f, 0.043209426f, -0.01636652f, 0.0029203598f);
  Floats angle = Fma(t * z, tail, t);
  angle = hn::IfThenElse(steep, Splat(kHalfPi[0]) - (angle - Splat(kHalfPi[1])), angle);
  const auto leftwards = hn::RebindMask(kFloats, BitsOf(x) < Splat(0));
  angle = hn::IfThenElse(leftwards, Splat(2 * kHalfPi[0]) - (angle - Splat(2 * kHalfPi[1])), angle);
  return hn::CopySign(angle, y);
}

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_TRIGONOMETRY_H_
