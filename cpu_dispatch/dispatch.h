// Finds out what this CPU can run, and hands out the kernels of a tier that it can.
#ifndef FEDLANE_CPU_DISPATCH_DISPATCH_H_
#define FEDLANE_CPU_DISPATCH_DISPATCH_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cpu_dispatch/kernels.h"

namespace fedlane::cpu {

struct Tier {
  std::string name;
  const Kernels* kernels = nullptr;
  // What the tier needs and the CPU or the operating system lacks. Usable only if empty.
  std::vector<std::string> missing_features;
};

struct Cpu {
  std::string name;
  // The tiers built for this architecture, best first. The last is `portable`.
  std::vector<Tier> tiers;
};

Cpu ProbeCpu();

// Every tier of every architecture.
inline constexpr std::string_view kTierNames[] = {"avx512", "avx2", "neon", "portable"};

struct TierChoice {
  // Null if there is none; then `refusal` names the CPU, what it lacks and the way on.
  const Tier* tier = nullptr;
  std::string refusal;
};

// Takes the tier named, or with an empty name the best one other than `portable`.
TierChoice ChooseTier(const Cpu& cpu, std::string_view requested);

// Puts the calling thread in the mode that kernels assume, while it lives: round to nearest, with
// denormal inputs and results flushed to zero.
class ScopedFloatMode {
 public:
  ScopedFloatMode();
  ~ScopedFloatMode();
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;

 private:
  uint64_t saved_;
};

// Runs each family of kernels on known answers, and checks that the calling thread is in
// ScopedFloatMode. Returns what went wrong, or an empty string.
std::string SelfTest(const Kernels& kernels);

}  // namespace fedlane::cpu

#endif  // FEDLANE_CPU_DISPATCH_DISPATCH_H_
