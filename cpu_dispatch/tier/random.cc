// Threefry-2x32-20, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
#include <cstdint>

#include "cpu_dispatch/tier/entry_points.h"
#include "cpu_dispatch/tier/lane_group.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {
namespace {

using Words = Vector<uint32_t>;

template <int... kRotations>
HWY_INLINE void Mix(Words& x0, Words& x1) {
  ((x0 = x0 + x1, x1 = hn::RotateRight<32 - kRotations>(x1) ^ x0), ...);
}

HWY_INLINE void Threefry(const uint32_t (&keys)[3], Words& x0, Words& x1) {
  x0 = x0 + Splat(keys[0]);
  x1 = x1 + Splat(keys[1]);
  FEDLANE_UNROLL
  for (uint32_t injection = 1; injection <= 5; ++injection) {
    if (injection % 2 == 1) {
      Mix<13, 15, 26, 6>(x0, x1);
    } else {
      Mix<17, 29, 16, 24>(x0, x1);
    }
    x0 = x0 + Splat(keys[injection % 3]);
    x1 = x1 + Splat(keys[(injection + 1) % 3] + injection);
  }
}

HWY_INLINE Floats ToUnitInterval(Words bits) {
  return hn::ConvertTo(kFloats, hn::BitCast(kInts, hn::ShiftRight<8>(bits))) * Splat(0x1p-24f);
}

}  // namespace

void RandomUniform(uint64_t key, int64_t count, float* out) {
  const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  const uint32_t keys[3] = {low, high, low ^ high ^ 0x1bd11bda};
  Words counters = hn::Iota(Tag<uint32_t>(), 0);
  for (int64_t e = 0; e < count; e += 2 * kGroupLanes) {
    LaneGroup<float> first, second;
    FEDLANE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      Words x0 = counters, x1 = Splat(0u);
      Threefry(keys, x0, x1);
      first.vectors[v] = ToUnitInterval(x0);
      second.vectors[v] = ToUnitInterval(x1);
      counters = counters + Splat<uint32_t>(kLanes);
    }
    first.Store(out + e, count - e);
    if (count - e > kGroupLanes) second.Store(out + e + kGroupLanes, count - e - kGroupLanes);
  }
}

}  // namespace fedlane::cpu::FEDLANE_TIER
