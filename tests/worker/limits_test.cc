#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "worker/byte_size.h"
#include "worker/cache.h"
#include "worker/host_limits.h"
#include "worker/waves.h"

namespace fedlane::worker {
namespace {

TEST(ByteSizeTest, ReadsUnits) {
  EXPECT_EQ(ParseByteSize("4096"), 4096);
  EXPECT_EQ(ParseByteSize("2k"), 2048);
  EXPECT_EQ(ParseByteSize("512MB"), 512 << 20);
  EXPECT_EQ(ParseByteSize("1.5GiB"), 3 << 29);
  EXPECT_EQ(ParseByteSize("2T"), int64_t{1} << 41);
}

TEST(ByteSizeTest, RefusesWhatIsNotAPositiveSize) {
  for (const char* text : {"", "G", "0", "-1G", "1X", "1GG", "nan", "inf", "1e30"}) {
    EXPECT_EQ(ParseByteSize(text), std::nullopt) << text;
  }
}

TEST(ByteSizeTest, Writes) {
  EXPECT_EQ(ByteSizeText(1023), "1023 bytes");
  EXPECT_EQ(ByteSizeText(3 << 29), "1.5 GiB");
  EXPECT_EQ(ByteSizeText(int64_t{1} << 50), "1024 TiB");
}

class CgroupTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) {
    const std::filesystem::path path = root_ + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << "\n";
  }

  const std::string root_ = testing::TempDir() + "fedlane-cgroups-" + std::to_string(getpid());
};

TEST_F(CgroupTest, TakesTheTightestAncestorInVersion2) {
  Write("/proc/self/cgroup", "0::/outer/inner");
  Write("/sys/fs/cgroup/outer/inner/cpu.max", "max 100000");
  Write("/sys/fs/cgroup/outer/inner/memory.max", "2000");
  Write("/sys/fs/cgroup/outer/cpu.max", "250000 100000");
  Write("/sys/fs/cgroup/outer/memory.max", "1000");
  EXPECT_EQ(ReadCgroupLimits(root_).cpus, 3);
  EXPECT_EQ(ReadCgroupLimits(root_).memory_bytes, 1000);
}

TEST_F(CgroupTest, FindsAContainersGroupAtTheTopInVersion1) {
  Write("/proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000");
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000");
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  EXPECT_EQ(ReadCgroupLimits(root_).cpus, 2);
  EXPECT_EQ(ReadCgroupLimits(root_).memory_bytes, 5000);
}

TEST_F(CgroupTest, FindsNoLimitWhereThereIsNone) {
  Write("/proc/self/cgroup", "1:cpu:/\n0::/");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  Write("/sys/fs/cgroup/memory.max", "max");
  EXPECT_EQ(ReadCgroupLimits(root_).cpus, std::nullopt);
  EXPECT_EQ(ReadCgroupLimits(root_).memory_bytes, std::nullopt);
}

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
