#include <algorithm>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "cpu_dispatch/dispatch.h"

namespace fedlane::cpu {
namespace {

constexpr std::string_view kPortable = "portable";

template <class Names>
std::string Join(const Names& names) {
  std::string text;
  for (const std::string_view name : names) {
    if (!text.empty()) text += ", ";
    text += name;
  }
  return text;
}

const Tier* BestVectorTier(const Cpu& cpu) {
  for (const Tier& tier : cpu.tiers) {
    if (tier.name != kPortable && tier.missing_features.empty()) return &tier;
  }
  return nullptr;
}

std::string WayOn(const Cpu& cpu) {
  const std::string portable = "FEDLANE_ISA=portable (for fedlane-worker, --isa portable)";
  if (const Tier* best = BestVectorTier(cpu)) {
    return "Ask for '" + best->name + "' or for no tier, or use the slow kernels with " + portable +
           ".";
  }
  return "To run anyway, slowly, set " + portable +
         ". In a virtual machine, check that the hypervisor passes the CPU's features through.";
}

TierChoice Refuse(const Cpu& cpu, const std::string& reason) {
  return {nullptr, reason + " " + WayOn(cpu)};
}

TierChoice RefuseForFeatures(const Cpu& cpu, const Tier& tier) {
  return Refuse(cpu, "This CPU (" + cpu.name + ") cannot run the '" + tier.name +
                         "' tier: it lacks " + Join(tier.missing_features) +
                         ", or the operating system has not enabled them.");
}

TierChoice ChooseAutomatically(const Cpu& cpu) {
  if (const Tier* best = BestVectorTier(cpu)) return {best, ""};
  for (auto tier = cpu.tiers.rbegin(); tier != cpu.tiers.rend(); ++tier) {
    if (tier->name != kPortable) return RefuseForFeatures(cpu, *tier);
  }
  return Refuse(cpu, "Fedlane has no vector kernels for this CPU (" + cpu.name + ").");
}

}  // namespace

TierChoice ChooseTier(const Cpu& cpu, std::string_view requested) {
  if (requested.empty()) return ChooseAutomatically(cpu);
  for (const Tier& tier : cpu.tiers) {
    if (tier.name != requested) continue;
    return tier.missing_features.empty() ? TierChoice{&tier, ""} : RefuseForFeatures(cpu, tier);
  }
  const std::string quoted = "'" + std::string(requested) + "'";
  if (std::ranges::find(kTierNames, requested) == std::end(kTierNames)) {
    return Refuse(cpu, "There is no tier named " + quoted + " for this CPU (" + cpu.name +
                           ") or any other: the tiers are " + Join(kTierNames) + ".");
  }
  return Refuse(cpu, "This CPU (" + cpu.name + ") cannot run the " + quoted +
                         " tier, which is for another architecture.");
}

}  // namespace fedlane::cpu
