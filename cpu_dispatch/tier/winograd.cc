// The tile transforms of Winograd's F(4x4, 3x3), on the points 0, 1, -1, 2, -2 and infinity.
// Vectors run across the channels.
#include <cstdint>

#include "cpu_dispatch/kernels.h"
#include "cpu_dispatch/tier/entry_points.h"
#include "cpu_dispatch/tier/simd.h"
#include "cpu_dispatch/tier/window_loops.h"

namespace fedlane::cpu::FEDLANE_TIER {
namespace {

constexpr int kPoints = 6;

// A tile t of kSize squared has the planes M t M'.
template <TileForm kForm>
struct Transform;

template <>
struct Transform<TileForm::kImage> {
  static constexpr int kSize = 6;
  static constexpr float kM[kPoints][kSize] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0},
                                               {0, 4, -4, -1, 1, 0}, {0, -2, -1, 2, 1, 0},
                                               {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
};

template <>
struct Transform<TileForm::kResult> {
  static constexpr int kSize = 4;
  static constexpr float kM[kPoints][kSize] = {{1, 0, 0, 0}, {1, 1, 1, 1},   {1, -1, 1, -1},
                                               {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1}};
};

template <>
struct Transform<TileForm::kKernel> {
  static constexpr int kSize = 3;
  static constexpr float kM[kPoints][kSize] = {{1.f / 4, 0, 0},
                                               {-1.f / 6, -1.f / 6, -1.f / 6},
                                               {-1.f / 6, 1.f / 6, -1.f / 6},
                                               {1.f / 24, 1.f / 12, 1.f / 6},
                                               {1.f / 24, -1.f / 12, 1.f / 6},
                                               {0, 0, 1}};
};

// store(i, the sum over j of M[i][j] load(j)), or with M'. Once it is unrolled, the tests on the
// coefficients cost nothing. A sum starts from a term whose coefficient is 1, if it has one.
template <TileForm kForm, bool kAdjoint, class Load, class Store>
HWY_INLINE void Combine(Load load, Store store) {
  using T = Transform<kForm>;
  constexpr int kIn = kAdjoint ? kPoints : T::kSize, kOut = kAdjoint ? T::kSize : kPoints;
  Floats in[kIn];
  FEDLANE_UNROLL
  for (int j = 0; j < kIn; ++j) in[j] = load(j);
  FEDLANE_UNROLL
  for (int i = 0; i < kOut; ++i) {
    const auto coefficient = [i](int j) FEDLANE_INLINE_LAMBDA {
      return kAdjoint ? T::kM[j][i] : T::kM[i][j];
    };
    int lead = -1;
    FEDLANE_UNROLL
    for (int j = 0; j < kIn; ++j) {
      if (coefficient(j) == 1 || (lead < 0 && coefficient(j) != 0)) lead = j;
    }
    Floats sum = coefficient(lead) == 1 ? in[lead] : in[lead] * Splat(coefficient(lead));
    FEDLANE_UNROLL
    for (int j = 0; j < kIn; ++j) {
      const float factor = coefficient(j);
      if (j == lead || factor == 0) continue;
      sum = factor == 1    ? sum + in[j]
            : factor == -1 ? sum - in[j]
            : factor > 0   ? hn::MulAdd(Splat(factor), in[j], sum)
                           : hn::NegMulAdd(Splat(-factor), in[j], sum);
    }
    store(i, sum);
  }
}

// Transforms a square down its columns, and then along its rows.
template <TileForm kForm, bool kAdjoint, class Load, class Store>
HWY_INLINE void CombineSquare(Load load, Store store) {
  constexpr int kIn = kAdjoint ? kPoints : Transform<kForm>::kSize;
  constexpr int kOut = kAdjoint ? Transform<kForm>::kSize : kPoints;
  Floats half[kOut][kIn];
  for (int column = 0; column < kIn; ++column) {
    Combine<kForm, kAdjoint>(
        [&](int row) FEDLANE_INLINE_LAMBDA { return load(row * kIn + column); },
        [&](int row, Floats value) FEDLANE_INLINE_LAMBDA { half[row][column] = value; });
  }
  for (int row = 0; row < kOut; ++row) {
    Combine<kForm, kAdjoint>([&](int column) FEDLANE_INLINE_LAMBDA { return half[row][column]; },
                             [&](int column, Floats value)
                                 FEDLANE_INLINE_LAMBDA { store(row * kOut + column, value); });
  }
}

}  // namespace

template <TileForm kForm>
void ToPlanes(const Windows& given, const float* image, float* planes, int64_t plane_stride) {
  const Windows tiles = given;
  ForEachResult(tiles, [&](int64_t corner, int64_t at, int64_t,
                           int64_t lanes) FEDLANE_INLINE_LAMBDA {
    CombineSquare<kForm, false>(
        [&](int tap)
            FEDLANE_INLINE_LAMBDA { return LoadUpTo(image + corner + tiles.taps[tap], lanes); },
        [&](int plane, Floats value)
            FEDLANE_INLINE_LAMBDA { StoreUpTo(value, planes + at + plane * plane_stride, lanes); });
  });
}

template <TileForm kForm>
void FromPlanes(const Windows& given, const float* planes, int64_t plane_stride, float* image) {
  const Windows tiles = given;
  ForEachResult(tiles, [&](int64_t corner, int64_t at, int64_t,
                           int64_t lanes) FEDLANE_INLINE_LAMBDA {
    CombineSquare<kForm, true>(
        [&](int plane)
            FEDLANE_INLINE_LAMBDA { return LoadUpTo(planes + at + plane * plane_stride, lanes); },
        [&](int tap, Floats value) FEDLANE_INLINE_LAMBDA {
          float* target = image + corner + tiles.taps[tap];
          if constexpr (kForm == TileForm::kImage) value = value + LoadUpTo(target, lanes);
          StoreUpTo(value, target, lanes);
        });
  });
}

template void ToPlanes<TileForm::kImage>(const Windows&, const float*, float*, int64_t);
template void ToPlanes<TileForm::kResult>(const Windows&, const float*, float*, int64_t);
template void ToPlanes<TileForm::kKernel>(const Windows&, const float*, float*, int64_t);
template void FromPlanes<TileForm::kImage>(const Windows&, const float*, int64_t, float*);
template void FromPlanes<TileForm::kResult>(const Windows&, const float*, int64_t, float*);
template void FromPlanes<TileForm::kKernel>(const Windows&, const float*, int64_t, float*);

}  // namespace fedlane::cpu::FEDLANE_TIER
