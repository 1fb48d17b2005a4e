#include <cstdint>

#include "cpu_dispatch/kernels.h"
#include "cpu_dispatch/tier/entry_points.h"
#include "cpu_dispatch/tier/lane_group.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {
namespace {

template <ReduceOp kOp>
struct Reducer {
  static constexpr auto Identity() {
    if constexpr (kOp == ReduceOp::kSum) return 0.0f;
    if constexpr (kOp == ReduceOp::kMax) return -kInfinity;
    if constexpr (kOp == ReduceOp::kMin) return kInfinity;
    if constexpr (kOp == ReduceOp::kSumInt) return int32_t{0};
    if constexpr (kOp == ReduceOp::kMaxInt) return INT32_MIN;
    if constexpr (kOp == ReduceOp::kMinInt) return INT32_MAX;
  }

  template <class V>
  HWY_INLINE V operator()(V a, V b) const {
    if constexpr (kOp == ReduceOp::kSum || kOp == ReduceOp::kSumInt) return a + b;
    if constexpr (kOp == ReduceOp::kMax) return Maximum(a, b);
    if constexpr (kOp == ReduceOp::kMin) return Minimum(a, b);
    if constexpr (kOp == ReduceOp::kMaxInt) return hn::Max(a, b);
    if constexpr (kOp == ReduceOp::kMinInt) return hn::Min(a, b);
  }
};

template <class Op, class T>
HWY_INLINE T ReduceRow(const T* row, int64_t extent) {
  auto lanes = LaneGroup<T>::Filled(Op::Identity());
  int64_t p = 0;
  for (; p + kGroupLanes <= extent; p += kGroupLanes) {
    lanes.Accumulate(LaneGroup<T>::Load(row + p), Op());
  }
  if (p < extent) lanes.Accumulate(LaneGroup<T>::Load(row + p, extent - p, Op::Identity()), Op());
  return lanes.Fold(Op());
}

// Folds `rows` rows into `columns` results, which fill kVectors vectors but for the last.
template <class Op, int kVectors, class T>
HWY_INLINE void ReduceStrip(const T* in, int64_t rows, int64_t stride, int64_t columns, bool resume,
                            T* out) {
  Vector<T> totals[kVectors];
  FEDLANE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    totals[v] = resume ? LoadUpTo(out + v * kLanes, columns - v * kLanes) : Splat(Op::Identity());
  }
  for (int64_t row = 0; row < rows; ++row, in += stride) {
    FEDLANE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      totals[v] = Op()(totals[v], LoadUpTo(in + v * kLanes, columns - v * kLanes));
    }
  }
  FEDLANE_UNROLL
  for (int v = 0; v < kVectors; ++v) StoreUpTo(totals[v], out + v * kLanes, columns - v * kLanes);
}

template <class Op, class T>
HWY_INLINE void ReduceColumns(const T* in, int64_t extent, int64_t inner, T* out) {
  // A few rows at a time, so that a large input is read almost in order.
  constexpr int64_t kBlockRows = 32;
  constexpr int kVectors = 4;
  for (int64_t row = 0; row == 0 || row < extent; row += kBlockRows) {
    const T* block = in + row * inner;
    const int64_t rows = Smaller(kBlockRows, extent - row);
    int64_t j = 0;
    for (; j + kVectors * kLanes <= inner; j += kVectors * kLanes) {
      ReduceStrip<Op, kVectors>(block + j, rows, inner, kVectors * kLanes, row > 0, out + j);
    }
    for (; j + kLanes <= inner; j += kLanes) {
      ReduceStrip<Op, 1>(block + j, rows, inner, kLanes, row > 0, out + j);
    }
    if (j < inner) ReduceStrip<Op, 1>(block + j, rows, inner, inner - j, row > 0, out + j);
  }
}

}  // namespace

template <ReduceOp kOp>
void Reduce(const void* in, int64_t outer, int64_t extent, int64_t inner, void* out) {
  using Op = Reducer<kOp>;
  using T = decltype(Op::Identity());
  const T* values = static_cast<const T*>(in);
  T* results = static_cast<T*>(out);
  if (inner == 1) {
    for (int64_t i = 0; i < outer; ++i) results[i] = ReduceRow<Op>(values + i * extent, extent);
    return;
  }
  for (int64_t i = 0; i < outer; ++i) {
    ReduceColumns<Op>(values + i * extent * inner, extent, inner, results + i * inner);
  }
}

template void Reduce<ReduceOp::kSum>(const void*, int64_t, int64_t, int64_t, void*);
template void Reduce<ReduceOp::kMax>(const void*, int64_t, int64_t, int64_t, void*);
template void Reduce<ReduceOp::kMin>(const void*, int64_t, int64_t, int64_t, void*);
template void Reduce<ReduceOp::kSumInt>(const void*, int64_t, int64_t, int64_t, void*);
template void Reduce<ReduceOp::kMaxInt>(const void*, int64_t, int64_t, int64_t, void*);
template void Reduce<ReduceOp::kMinInt>(const void*, int64_t, int64_t, int64_t, void*);

}  // namespace fedlane::cpu::FEDLANE_TIER
