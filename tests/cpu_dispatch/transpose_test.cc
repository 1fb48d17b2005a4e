#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "tests/cpu_dispatch/tier_fixture.h"

namespace fedlane::cpu {
namespace {

using TransposeTest = TierTest;

TEST_P(TransposeTest, MovesEveryBitAndLeavesTheGapsAlone) {
  for (const int64_t rows : {0, 1, 3, 4, 7, 8, 10, 16, 17, 45}) {
    for (const int64_t columns : {0, 1, 3, 4, 5, 16, 19, 258}) {
      const int64_t in_gap = columns == 0 || rows == 0 ? 0 : inputs_.Between(0, 2);
      const int64_t out_gap = columns == 0 || rows == 0 ? 0 : inputs_.Between(0, 2);
      const int64_t in_stride = columns + in_gap, out_stride = rows + out_gap;
      const Fenced in(inputs_.AnyBits<int32_t>(rows * in_stride - in_gap));
      const Fenced out(inputs_.AnyBits<int32_t>(columns * out_stride - out_gap));
      std::vector<int32_t> expected = out.values();
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < columns; ++j) {
          expected[j * out_stride + i] = in.data()[i * in_stride + j];
        }
      }
      kernels().transpose(in.data(), rows, columns, in_stride, out.data(), out_stride);
      EXPECT_EQ(out.values(), expected) << rows << " by " << columns;
    }
  }
}

FEDLANE_TEST_ON_EVERY_TIER(TransposeTest);

}  // namespace
}  // namespace fedlane::cpu
