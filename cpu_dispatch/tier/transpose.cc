#include <cstdint>

#include "cpu_dispatch/tier/entry_points.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {
namespace {

struct Transposition {
  const float* in;
  int64_t rows, columns, in_stride;
  float* out;
  int64_t out_stride;
};

void TransposeElements(const Transposition t) {
  for (int64_t i = 0; i < t.rows; ++i) {
    for (int64_t j = 0; j < t.columns; ++j) {
      __builtin_memcpy(t.out + j * t.out_stride + i, t.in + i * t.in_stride + j, sizeof(float));
    }
  }
}

#if HWY_TARGET != HWY_SCALAR

// Four columns of every fourth row. Loading them into place saves the shuffles across 128 bits.
template <class D>
HWY_INLINE hn::Vec<D> LoadQuads(D d, const float* in, int64_t stride) {
  constexpr int64_t kHalf = hn::MaxLanes(D()) / 2;
  if constexpr (kHalf < 4) {
    return hn::LoadU(d, in);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, LoadQuads(half, in + kHalf * stride, stride),
                       LoadQuads(half, in, stride));
  }
}

// Turns a vector's worth of rows by four columns into four vectors.
template <class D>
HWY_INLINE void TransposeTile(D d, const float* in, int64_t in_stride, float* out,
                              int64_t out_stride) {
  const auto r0 = LoadQuads(d, in, in_stride), r1 = LoadQuads(d, in + in_stride, in_stride);
  const auto r2 = LoadQuads(d, in + 2 * in_stride, in_stride);
  const auto r3 = LoadQuads(d, in + 3 * in_stride, in_stride);
  const auto left_even = hn::InterleaveLower(d, r0, r2), left_odd = hn::InterleaveLower(d, r1, r3);
  const auto right_even = hn::InterleaveUpper(d, r0, r2);
  const auto right_odd = hn::InterleaveUpper(d, r1, r3);
  hn::StoreU(hn::InterleaveLower(d, left_even, left_odd), d, out);
  hn::StoreU(hn::InterleaveUpper(d, left_even, left_odd), d, out + out_stride);
  hn::StoreU(hn::InterleaveLower(d, right_even, right_odd), d, out + 2 * out_stride);
  hn::StoreU(hn::InterleaveUpper(d, right_even, right_odd), d, out + 3 * out_stride);
}

// For at least four rows and columns. The tiles at the edges overlap their neighbours.
template <class D>
void TransposeTiles(D d, const Transposition t) {
  constexpr int64_t kTileRows = hn::MaxLanes(D());
  if constexpr (kTileRows > 4) {
    if (t.rows < kTileRows) return TransposeTiles(hn::Half<D>(), t);
  }
  // Bounds the lines of output that are partly written at any time.
  constexpr int64_t kBlockColumns = 256;
  for (int64_t block = 0; block < t.columns; block += kBlockColumns) {
    const int64_t last = Smaller(block + kBlockColumns, t.columns) - 4;
    for (int64_t row = 0; row < t.rows; row += kTileRows) {
      const int64_t i = Smaller(row, t.rows - kTileRows);
      const float* in = t.in + i * t.in_stride;
      for (int64_t j = block; j < last; j += 4) {
        TransposeTile(d, in + j, t.in_stride, t.out + j * t.out_stride + i, t.out_stride);
      }
      TransposeTile(d, in + last, t.in_stride, t.out + last * t.out_stride + i, t.out_stride);
    }
  }
}

#endif

}  // namespace

void Transpose(const void* in, int64_t rows, int64_t columns, int64_t in_row_stride, void* out,
               int64_t out_row_stride) {
  const Transposition t{static_cast<const float*>(in), rows,          columns, in_row_stride,
                        static_cast<float*>(out),      out_row_stride};
#if HWY_TARGET != HWY_SCALAR
  if (rows >= 4 && columns >= 4) return TransposeTiles(kFloats, t);
#endif
  TransposeElements(t);
}

}  // namespace fedlane::cpu::FEDLANE_TIER
