// The inner loops of a matrix product: a few rows of c, computed in register tiles.
#ifndef FEDLANE_CPU_DISPATCH_TIER_MATMUL_STRIP_H_
#define FEDLANE_CPU_DISPATCH_TIER_MATMUL_STRIP_H_

#include <cstdint>

#include "cpu_dispatch/kernels.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {

inline constexpr int kMaxTileVectors = 4;
inline constexpr int kMaxTileRows = 12;

// The registers hold a tile, one row of its panel of b, and one element of a.
constexpr int MaxTileRows(int vectors) {
  constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 32 : 16;
  return Smaller(kMaxTileRows, (kRegisters - vectors - 1) / vectors);
}

// What to prefetch during the arithmetic: a's next strip, or b's next block of k.
enum class Ahead { kNeither, kA, kB };

// One tile's rows, across one or more panels of b, each one tile wide, over one block of k.
//
// If `columns` is no multiple of kLanes, the last vector moves left and overlaps the one before it,
// which must be in the same panel. With fewer than kLanes columns, b must be padded to a vector.
struct Strip {
  int64_t depth;
  int64_t columns;
  MatrixView a;

  // Element (p, j) of panel t is b[t * b_panel_stride + p * b_row_stride + j].
  const float* b;
  int64_t b_row_stride;
  int64_t b_panel_stride;
  Ahead ahead;

  // Unfinished sums, tile after tile. They start from zero if `resume` is null, and go through the
  // epilogue to c if `suspend` is.
  const float* resume;
  float* suspend;

  float* c;
  int64_t c_row_stride;
  const float* bias;
  bool relu;
  const float* addend;
  float scale;
};

using StripKernel = void (*)(const Strip& strip);

StripKernel FindStripKernel(int64_t rows, int64_t vectors);

inline constexpr int kLineFloats = 16;

// The address may lie outside the operands: a prefetch neither reads nor faults.
HWY_INLINE void Prefetch(const float* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_MATMUL_STRIP_H_
