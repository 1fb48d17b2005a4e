// Loops whose vectors run across an image's channels.
#ifndef FEDLANE_CPU_DISPATCH_TIER_WINDOW_LOOPS_H_
#define FEDLANE_CPU_DISPATCH_TIER_WINDOW_LOOPS_H_

#include <cstdint>

#include "cpu_dispatch/kernels.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {

// Calls visit(first, lanes) for each vector of `count` elements. All but the last are whole, which
// the compiler can see.
template <class Visit>
HWY_INLINE void ForEachVector(int64_t count, Visit visit) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) visit(first, kLanes);
  if (first < count) visit(first, count - first);
}

// Calls visit(the window's offset in the image, its result's offset, the channel, lanes).
template <class Visit>
HWY_INLINE void ForEachResult(const Windows& windows, Visit visit) {
  for (int64_t p = 0; p < windows.count; ++p) {
    ForEachVector(windows.channels, [&](int64_t c, int64_t lanes) FEDLANE_INLINE_LAMBDA {
      visit(windows.corners[p] + c, p * windows.channels + c, c, lanes);
    });
  }
}

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_WINDOW_LOOPS_H_
