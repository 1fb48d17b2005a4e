#include "worker/host_limits.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace fedlane::worker {
namespace {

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

}  // namespace
}  // namespace fedlane::worker
