#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "cpu_dispatch/dispatch.h"
#include "cpu_dispatch/tables.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <cpuinfo_x86.h>
#endif

namespace fedlane::cpu {

#if defined(__x86_64__)
namespace {

struct Feature {
  const char* name;
  bool present;
};

std::vector<std::string> Missing(std::initializer_list<Feature> features) {
  std::vector<std::string> names;
  for (const Feature& feature : features) {
    if (!feature.present) names.emplace_back(feature.name);
  }
  return names;
}

// Holds LAHF and LZCNT, which cpu_features does not report.
unsigned ExtendedFeatureBits() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(0x80000001, &eax, &ebx, &ecx, &edx) != 0 ? ecx : 0;
}

std::string CpuName(const cpu_features::X86Info& info) {
  const std::string_view brand = info.brand_string;
  const size_t first = brand.find_first_not_of(' ');
  if (first == std::string_view::npos) return std::string(info.vendor) + " x86-64";
  return std::string(brand.substr(first, brand.find_last_not_of(' ') + 1 - first));
}

}  // namespace

Cpu ProbeCpu() {
  // cpu_features reports AVX, FMA and AVX-512 only if the operating system saves their registers.
  const cpu_features::X86Info info = cpu_features::GetX86Info();
  const cpu_features::X86Features& has = info.features;
  const unsigned extended = ExtendedFeatureBits();

  const std::vector<std::string> below_v3 = Missing({
      {"SSE3", has.sse3 != 0},
      {"SSSE3", has.ssse3 != 0},
      {"SSE4.1", has.sse4_1 != 0},
      {"SSE4.2", has.sse4_2 != 0},
      {"POPCNT", has.popcnt != 0},
      {"CMPXCHG16B", has.cx16 != 0},
      {"LAHF", (extended & bit_LAHF_LM) != 0},
      {"AVX", has.avx != 0},
      {"AVX2", has.avx2 != 0},
      {"FMA", has.fma3 != 0},
      {"F16C", has.f16c != 0},
      {"BMI1", has.bmi1 != 0},
      {"BMI2", has.bmi2 != 0},
      {"LZCNT", (extended & bit_LZCNT) != 0},
      {"MOVBE", has.movbe != 0},
  });
  std::vector<std::string> below_v4 = Missing({
      {"AVX512F", has.avx512f != 0},
      {"AVX512BW", has.avx512bw != 0},
      {"AVX512CD", has.avx512cd != 0},
      {"AVX512DQ", has.avx512dq != 0},
      {"AVX512VL", has.avx512vl != 0},
  });
  below_v4.insert(below_v4.begin(), below_v3.begin(), below_v3.end());

  return {CpuName(info),
          {{"avx512", &avx512::kKernels, below_v4},
           {"avx2", &avx2::kKernels, below_v3},
           {"portable", &portable::kKernels, {}}}};
}

#else

// NEON is part of the aarch64 Linux ABI.
Cpu ProbeCpu() {
  return {"aarch64", {{"neon", &neon::kKernels, {}}, {"portable", &portable::kKernels, {}}}};
}

#endif

}  // namespace fedlane::cpu
