#include "worker/waves.h"

#include <gtest/gtest.h>

#include "worker/cache.h"

namespace fedlane::worker {
namespace {

TEST(WavesTest, CountsASharedTableOnceAndTakesAtLeastOneClient) {
  const int64_t ids[] = {1, 2};
  const int64_t bytes[] = {1000, 1000};
  const ClientPlan first{.table_ids = {ids, 1}, .table_bytes = {bytes, 1}};
  const ClientPlan both{.table_ids = ids, .table_bytes = bytes};
  const ClientPlan clients[] = {first, first, both};
  const int64_t exact = 2 * (1000 + Cache::kEntryBytes);

  EXPECT_EQ(NextWave(clients, exact).clients.size(), 3);
  EXPECT_EQ(NextWave(clients, exact).tables.size(), 2);
  EXPECT_EQ(NextWave(clients, exact - 1).clients.size(), 2);
  EXPECT_EQ(NextWave(clients, exact - 1).tables.size(), 1);
  EXPECT_EQ(NextWave({both, both}, 0).tables.size(), 2);
}

TEST(WavesTest, SizesThatOverflowAreTooLarge) {
  const int64_t bytes[] = {INT64_MAX - 1, 2};
  EXPECT_EQ(RowBytes({.table_bytes = bytes}), INT64_MAX);
}

}  // namespace
}  // namespace fedlane::worker
