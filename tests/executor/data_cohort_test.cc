#include <cstdint>
#include <limits>
#include <vector>

#include "executor/data/cohort.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace fedlane {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Three clients, of 5, 9 and 5 examples.
std::vector<int64_t> ThreeClients() {
  // clang-format off
  return {3, 100, -1, 300,
          5, 1, 2, 71, 40, 1, 0,
          9, 2, 1, 72, 73, 8, 16, 7,
          5, 0, 0};
  // clang-format on
}

TEST(ParseCohortTest, RanksByExamplesAndThenByPosition) {
  const std::vector<int64_t> words = ThreeClients();
  const std::vector<ClientPlan> clients = ParseCohort(words).value();
  ASSERT_EQ(clients.size(), 3);
  EXPECT_EQ(clients[0].position, 1);
  EXPECT_EQ(clients[1].position, 0);
  EXPECT_EQ(clients[2].position, 2);
  EXPECT_EQ(clients[0].key, std::numeric_limits<uint64_t>::max());
  EXPECT_THAT(clients[0].table_ids, ElementsAre(72, 73));
  EXPECT_THAT(clients[0].table_bytes, ElementsAre(8, 16));
  EXPECT_THAT(clients[0].pipeline, ElementsAre(7));
}

TEST(ParseCohortTest, AcceptsNoClients) {
  EXPECT_THAT(ParseCohort({}).value(), IsEmpty());
  EXPECT_THAT(ParseCohort({0}).value(), IsEmpty());
}

TEST(ParseCohortTest, RefusesEveryTruncationAndTrailingWords) {
  std::vector<int64_t> words = ThreeClients();
  for (size_t length = 1; length < words.size(); ++length) {
    EXPECT_FALSE(ParseCohort(absl::MakeConstSpan(words).first(length)).ok()) << length;
  }
  words.push_back(0);
  EXPECT_FALSE(ParseCohort(words).ok());
}

TEST(ParseCohortTest, RefusesImpossibleCounts) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  for (const std::vector<int64_t>& words :
       std::vector<std::vector<int64_t>>{{-1},
                                         {kHuge},
                                         {1, 0, -1, 0, 0},
                                         {1, 0, 1, kHuge, 0},
                                         {1, 0, 1, 0, -1},
                                         {1, 0, 1, 1, 0, 7, -8}}) {
    EXPECT_TRUE(absl::IsInvalidArgument(ParseCohort(words).status()));
  }
}

}  // namespace
}  // namespace fedlane
