#include "cpu_dispatch/dispatch.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cfenv>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "cpu_dispatch/kernels.h"
#include "tests/cpu_dispatch/tier_fixture.h"

namespace fedlane::cpu {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

Cpu X86(const std::vector<std::string>& below_v4, const std::vector<std::string>& below_v3) {
  return {"Some Xeon",
          {{"avx512", nullptr, below_v4}, {"avx2", nullptr, below_v3}, {"portable", nullptr, {}}}};
}
Cpu Skylake() { return X86({}, {}); }
Cpu Broadwell() { return X86({"AVX512F"}, {}); }
Cpu Nehalem() { return X86({"AVX2", "FMA", "AVX512F"}, {"AVX2", "FMA"}); }

// The tier's name, or the refusal.
std::string Outcome(const Cpu& cpu, const std::string& requested) {
  const TierChoice choice = ChooseTier(cpu, requested);
  EXPECT_NE(choice.tier == nullptr, choice.refusal.empty());
  return choice.tier == nullptr ? choice.refusal : choice.tier->name;
}

TEST(ChooseTierTest, TakesTheBestTierThatTheCpuHas) {
  EXPECT_EQ(Outcome(Skylake(), ""), "avx512");
  EXPECT_EQ(Outcome(Broadwell(), ""), "avx2");
}

TEST(ChooseTierTest, TakesALesserTierWhenAsked) {
  EXPECT_EQ(Outcome(Skylake(), "avx2"), "avx2");
  EXPECT_EQ(Outcome(Nehalem(), "portable"), "portable");
}

TEST(ChooseTierTest, NeverFallsBackToPortable) {
  EXPECT_THAT(Outcome(Nehalem(), ""),
              AllOf(HasSubstr("Some Xeon"), HasSubstr("AVX2, FMA"), Not(HasSubstr("AVX512F")),
                    HasSubstr("FEDLANE_ISA=portable"), HasSubstr("--isa portable")));
}

TEST(ChooseTierTest, RefusesATierThatTheCpuLacksAndOffersOneThatItHas) {
  EXPECT_THAT(Outcome(Broadwell(), "avx512"),
              AllOf(HasSubstr("Some Xeon"), HasSubstr("AVX512F"), HasSubstr("'avx2'")));
}

TEST(ChooseTierTest, RefusesATierOfAnotherArchitecture) {
  EXPECT_THAT(Outcome(Skylake(), "neon"),
              AllOf(HasSubstr("'neon'"), HasSubstr("another architecture")));
}

TEST(ChooseTierTest, ListsTheTiersForAnUnknownName) {
  EXPECT_THAT(Outcome(Skylake(), "sse9"),
              AllOf(HasSubstr("'sse9'"), HasSubstr("avx512, avx2, neon, portable")));
}

#if defined(__x86_64__)

std::set<std::string> LinuxCpuFlags() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (!line.starts_with("flags")) continue;
    std::istringstream words(line);
    return {std::istream_iterator<std::string>(words), {}};
  }
  return {};
}

TEST(ProbeTest, AgreesWithLinux) {
  const std::set<std::string> flags = LinuxCpuFlags();
  ASSERT_TRUE(flags.contains("sse2"));
  const std::pair<std::string, std::string> names_and_flags[] = {
      {"SSE3", "pni"},          {"SSSE3", "ssse3"},       {"SSE4.1", "sse4_1"},
      {"SSE4.2", "sse4_2"},     {"POPCNT", "popcnt"},     {"CMPXCHG16B", "cx16"},
      {"LAHF", "lahf_lm"},      {"AVX", "avx"},           {"AVX2", "avx2"},
      {"FMA", "fma"},           {"F16C", "f16c"},         {"BMI1", "bmi1"},
      {"BMI2", "bmi2"},         {"LZCNT", "abm"},         {"MOVBE", "movbe"},
      {"AVX512F", "avx512f"},   {"AVX512BW", "avx512bw"}, {"AVX512CD", "avx512cd"},
      {"AVX512DQ", "avx512dq"}, {"AVX512VL", "avx512vl"}};
  std::vector<std::string> below_v3, below_v4;
  for (const auto& [name, flag] : names_and_flags) {
    if (flags.contains(flag)) continue;
    below_v4.push_back(name);
    if (!name.starts_with("AVX512")) below_v3.push_back(name);
  }
  ASSERT_THAT(BuiltTiers(), ElementsAre("avx512", "avx2", "portable"));
  EXPECT_EQ(HostCpu().tiers[0].missing_features, below_v4);
  EXPECT_EQ(HostCpu().tiers[1].missing_features, below_v3);
  EXPECT_NE(HostCpu().name, "");
}

#else

TEST(ProbeTest, FindsNeon) {
  EXPECT_THAT(BuiltTiers(), ElementsAre("neon", "portable"));
  EXPECT_EQ(Outcome(HostCpu(), ""), "neon");
}

#endif

TEST(FloatModeTest, HoldsWhileItLivesAndThenRestoresTheCallersMode) {
  const volatile float smallest = kSmallest, one = 1;
  // Volatile results keep each operation under the mode in which it is written.
  volatile float half_smallest = 0, sum = 0;
  std::fesetround(FE_UPWARD);
  {
    const ScopedFloatMode mode;
    half_smallest = smallest / 2;
    sum = one + smallest;
  }
  EXPECT_EQ(Bits(half_smallest), 0);
  EXPECT_EQ(Bits(sum), Bits(1));
  half_smallest = smallest / 2;
  sum = one + smallest;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(Bits(half_smallest), 0x00400000);
  EXPECT_EQ(Bits(sum), Bits(1) + 1);
}

TEST(FloatModeTest, TheSelfTestRequiresIt) {
  EXPECT_THAT(SelfTest(*HostCpu().tiers.back().kernels), HasSubstr("denormals"));
}

using SelfTestTest = TierTest;

TEST_P(SelfTestTest, Passes) { EXPECT_EQ(SelfTest(kernels()), ""); }

TEST_P(SelfTestTest, NamesTheFamilyThatIsCorrupt) {
  const auto verdict = [&](void (*corrupt)(Kernels&)) {
    Kernels table = kernels();
    corrupt(table);
    return SelfTest(table);
  };
  EXPECT_THAT(verdict([](Kernels& k) { k.map[0] = nullptr; }), HasSubstr("incomplete"));
  EXPECT_THAT(verdict([](Kernels& k) { k.matmul = [](const Matmul&) {}; }), HasSubstr("matmul"));
  EXPECT_THAT(verdict([](Kernels& k) { k.map[static_cast<int>(MapOp::kExp)] = k.map[0]; }),
              HasSubstr("element-wise"));
  EXPECT_THAT(verdict([](Kernels& k) { k.reduce[1] = k.reduce[2]; }), HasSubstr("reduction"));
  EXPECT_THAT(verdict([](Kernels& k) { k.softmax = k.log_softmax; }), HasSubstr("softmax"));
  EXPECT_THAT(verdict([](Kernels& k) { k.transpose = [](auto...) {}; }), HasSubstr("transpose"));
  EXPECT_THAT(verdict([](Kernels& k) { k.random_uniform = [](auto...) {}; }), HasSubstr("random"));
}

FEDLANE_TEST_ON_EVERY_TIER(SelfTestTest);

}  // namespace
}  // namespace fedlane::cpu
