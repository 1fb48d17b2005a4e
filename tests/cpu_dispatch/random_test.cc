#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "tests/cpu_dispatch/tier_fixture.h"

namespace fedlane::cpu {
namespace {

using Pair = std::array<uint32_t, 2>;

Pair Threefry(Pair counter, Pair key) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  Pair x = {counter[0] + key[0], counter[1] + key[1]};
  for (uint32_t round = 1; round <= 20; ++round) {
    x[0] += x[1];
    x[1] = std::rotl(x[1], kRotations[(round - 1) % 8]) ^ x[0];
    if (round % 4 == 0) {
      x[0] += schedule[round / 4 % 3];
      x[1] += schedule[(round / 4 + 1) % 3] + round / 4;
    }
  }
  return x;
}

// From Random123's known-answer vectors.
TEST(ThreefryModelTest, GivesThePublishedAnswers) {
  EXPECT_EQ(Threefry({0, 0}, {0, 0}), (Pair{0x6b200159, 0x99ba4efe}));
  EXPECT_EQ(Threefry({~0u, ~0u}, {~0u, ~0u}), (Pair{0x1cb996fc, 0xbb002be7}));
  EXPECT_EQ(Threefry({0x243f6a88, 0x85a308d3}, {0x13198a2e, 0x03707344}),
            (Pair{0xc4923a9c, 0x483df7a0}));
}

using RandomTest = TierTest;

TEST_P(RandomTest, FollowsTheDocumentedLayout) {
  for (uint32_t count = 0; count <= 100; ++count) {
    const std::vector<uint32_t> key = inputs_.AnyBits<uint32_t>(2);
    std::vector<float> expected(count);
    for (uint32_t e = 0; e < count; ++e) {
      const Pair words = Threefry({e / 32 * 16 + e % 16, 0}, {key[0], key[1]});
      expected[e] = static_cast<float>(words[e / 16 % 2] >> 8) * 0x1p-24f;
    }
    const Fenced<float> out(count, kSentinel);
    kernels().random_uniform(uint64_t{key[1]} << 32 | key[0], count, out.data());
    EXPECT_TRUE(AllSame(out.values(), expected)) << "count " << count;
  }
}

FEDLANE_TEST_ON_EVERY_TIER(RandomTest);

}  // namespace
}  // namespace fedlane::cpu
