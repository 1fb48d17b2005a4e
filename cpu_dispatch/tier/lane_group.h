// Sixteen logical lanes, however wide a vector is, so that all tiers sum a row in one order.
#ifndef FEDLANE_CPU_DISPATCH_TIER_LANE_GROUP_H_
#define FEDLANE_CPU_DISPATCH_TIER_LANE_GROUP_H_

#include <cstdint>

#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {

inline constexpr int kGroupLanes = 16;
inline constexpr int kGroupVectors = kGroupLanes / kLanes;

template <class V, class Combine>
HWY_INLINE auto FoldLanes(V v, Combine combine) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(hn::DFromV<V>()) > 1) {
    const hn::Half<hn::DFromV<V>> half;
    return FoldLanes(combine(hn::LowerHalf(half, v), hn::UpperHalf(half, v)), combine);
  }
#endif
  static_cast<void>(combine);
  return hn::GetLane(v);
}

template <class T>
struct LaneGroup {
  Vector<T> vectors[kGroupVectors];

  static HWY_INLINE LaneGroup Filled(T value) {
    LaneGroup group;
    FEDLANE_UNROLL
    for (Vector<T>& vector : group.vectors) vector = Splat(value);
    return group;
  }

  // The first `count` lanes come from memory, and the others are `padding`.
  static HWY_INLINE LaneGroup Load(const T* from, int64_t count = kGroupLanes, T padding = 0) {
    const Tag<T> tag;
    LaneGroup group = Filled(padding);
    FEDLANE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      const int64_t left = count - v * kLanes;
      if (left >= kLanes) {
        group.vectors[v] = hn::LoadU(tag, from + v * kLanes);
      } else if (left > 0) {
        group.vectors[v] = hn::IfThenElse(hn::FirstN(tag, left),
                                          LoadFirst(tag, from + v * kLanes, left), Splat(padding));
      }
    }
    return group;
  }

  HWY_INLINE void Store(T* to, int64_t count = kGroupLanes) const {
    FEDLANE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      if (count > v * kLanes) StoreUpTo(vectors[v], to + v * kLanes, count - v * kLanes);
    }
  }

  template <class Function>
  HWY_INLINE LaneGroup Map(Function function) const {
    LaneGroup group;
    FEDLANE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) group.vectors[v] = function(vectors[v]);
    return group;
  }

  template <class Combine>
  HWY_INLINE void Accumulate(const LaneGroup& other, Combine combine) {
    FEDLANE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) vectors[v] = combine(vectors[v], other.vectors[v]);
  }

  // Combines lane i with i + 8, then with i + 4, i + 2 and i + 1.
  template <class Combine>
  HWY_INLINE T Fold(Combine combine) const {
    LaneGroup group = *this;
    FEDLANE_UNROLL
    for (int half = kGroupVectors / 2; half > 0; half /= 2) {
      for (int v = 0; v < half; ++v) {
        group.vectors[v] = combine(group.vectors[v], group.vectors[v + half]);
      }
    }
    return FoldLanes(group.vectors[0], combine);
  }
};

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_LANE_GROUP_H_
