#include <cstdint>

#include "cpu_dispatch/dispatch.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fedlane::cpu {
namespace {

#if defined(__x86_64__)

// MXCSR: flush to zero, every exception masked, denormals are zero.
constexpr uint64_t kKernelMode = 0x8000 | 0x1f80 | 0x0040;

uint64_t ReadMode() { return _mm_getcsr(); }
void WriteMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }

#else

// FPCR: FZ alone, which covers inputs and results.
constexpr uint64_t kKernelMode = uint64_t{1} << 24;

uint64_t ReadMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void WriteMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

#endif

}  // namespace

ScopedFloatMode::ScopedFloatMode() : saved_(ReadMode()) { WriteMode(kKernelMode); }

ScopedFloatMode::~ScopedFloatMode() { WriteMode(saved_); }

}  // namespace fedlane::cpu
