#include "worker/byte_size.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace fedlane::worker
