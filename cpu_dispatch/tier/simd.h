// The vector types of the tier being compiled, and what Highway 1.0 lacks or leaves to the target.
//
// This folder is compiled once per tier, into the namespace FEDLANE_TIER. Nothing here may use a
// function or template of the standard library: the linker keeps one copy of each, and might give
// baseline code the one with this tier's instructions.
#ifndef FEDLANE_CPU_DISPATCH_TIER_SIMD_H_
#define FEDLANE_CPU_DISPATCH_TIER_SIMD_H_

#include <hwy/highway.h>

#include <cstdint>

// Highway falls back silently when a compiler flag is missing.
static_assert(HWY_TARGET == FEDLANE_HIGHWAY_TARGET);  // NOLINT(misc-redundant-expression)

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define FEDLANE_UNROLL _Pragma("GCC unroll 32")
#define FEDLANE_INLINE_LAMBDA __attribute__((always_inline))

namespace fedlane::cpu::FEDLANE_TIER {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vector = hn::Vec<Tag<T>>;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;

inline constexpr Tag<float> kFloats;
inline constexpr Tag<int32_t> kInts;
inline constexpr int kLanes = hn::MaxLanes(kFloats);

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kNan = __builtin_nanf("");

constexpr int64_t Smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Larger(int64_t a, int64_t b) { return a < b ? b : a; }
constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return DivideUp(a, b) * b; }

template <class T>
HWY_INLINE Vector<T> Splat(T value) {
  return hn::Set(Tag<T>(), value);
}
HWY_INLINE Ints BitsOf(Floats x) { return hn::BitCast(kInts, x); }
HWY_INLINE Floats FromBits(Ints bits) { return hn::BitCast(kFloats, bits); }

// LoadFirst and StoreFirst touch only the first `count` lanes, which must be fewer than all.
// The other lanes load as zero.
#if HWY_TARGET == HWY_AVX3

template <class D>
HWY_INLINE hn::Vec<D> LoadFirst(D d, const hn::TFromD<D>* from, int64_t count) {
  return hn::MaskedLoad(hn::FirstN(d, count), d, from);
}
template <class D>
HWY_INLINE void StoreFirst(hn::Vec<D> v, D d, hn::TFromD<D>* to, int64_t count) {
  hn::BlendedStore(v, hn::FirstN(d, count), d, to);
}

#elif HWY_TARGET == HWY_SCALAR

template <class D>
HWY_INLINE hn::Vec<D> LoadFirst(D d, const hn::TFromD<D>* /*from*/, int64_t /*count*/) {
  return hn::Zero(d);
}
template <class D>
HWY_INLINE void StoreFirst(hn::Vec<D> /*v*/, D /*d*/, hn::TFromD<D>* /*to*/, int64_t /*count*/) {}

#else

// By halves: NEON has no masks, AVX2's masked stores are very slow on AMD, and a load is forwarded
// from an earlier store only if it lies within it.
template <class D>
HWY_INLINE hn::Vec<D> LoadFirst(D d, const hn::TFromD<D>* from, int64_t count) {
  constexpr int64_t kHalf = hn::MaxLanes(D()) / 2;
  if constexpr (kHalf == 0) {
    return hn::Zero(d);
  } else {
    const hn::Half<D> half;
    const auto rest = LoadFirst(half, from + (count & kHalf), count);
    if (count & kHalf) return hn::Combine(d, rest, hn::LoadU(half, from));
    return hn::Combine(d, hn::Zero(half), rest);
  }
}
template <class D>
HWY_INLINE void StoreFirst(hn::Vec<D> v, D /*d*/, hn::TFromD<D>* to, int64_t count) {
  constexpr int64_t kHalf = hn::MaxLanes(D()) / 2;
  if constexpr (kHalf > 0) {
    const hn::Half<D> half;
    auto rest = hn::LowerHalf(half, v);
    if (count & kHalf) {
      hn::StoreU(rest, half, to);
      rest = hn::UpperHalf(half, v);
    }
    StoreFirst(rest, half, to + (count & kHalf), count);
  }
}

#endif

// As LoadFirst and StoreFirst, for any count.
template <class T>
HWY_INLINE Vector<T> LoadUpTo(const T* from, int64_t count) {
  return count >= kLanes ? hn::LoadU(Tag<T>(), from) : LoadFirst(Tag<T>(), from, count);
}
template <class T>
HWY_INLINE void StoreUpTo(Vector<T> v, T* to, int64_t count) {
  if (count >= kLanes) {
    hn::StoreU(v, Tag<T>(), to);
  } else {
    StoreFirst(v, Tag<T>(), to, count);
  }
}

// a * b + c, rounded once even where hn::MulAdd rounds twice.
HWY_INLINE Floats Fma(Floats a, Floats b, Floats c) {
#if HWY_TARGET == HWY_SCALAR
  // The product is exact in double. Rounding the sum to odd makes the second rounding harmless.
  const double product = static_cast<double>(a.raw) * b.raw;
  const double sum = product + c.raw;
  const double c_part = sum - product;
  const double error = (product - (sum - c_part)) + (c.raw - c_part);
  auto bits = __builtin_bit_cast(int64_t, sum);
  if ((bits & 1) == 0 && (error < 0 || error > 0)) bits += (error > 0) == (sum > 0) ? 1 : -1;
  return Splat(static_cast<float>(__builtin_bit_cast(double, bits)));
#else
  return hn::MulAdd(a, b, c);
#endif
}

// Unlike hn::Max and hn::Min these keep a NaN, and agree on all targets: `a` if it is a NaN, and
// `b` if the two compare equal.
template <class V>
HWY_INLINE V Maximum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}
template <class V>
HWY_INLINE V Minimum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
}

HWY_INLINE Floats Relu(Floats x) { return hn::IfThenZeroElse(hn::Le(x, Splat(0.0f)), x); }

}  // namespace fedlane::cpu::FEDLANE_TIER

#endif  // FEDLANE_CPU_DISPATCH_TIER_SIMD_H_
