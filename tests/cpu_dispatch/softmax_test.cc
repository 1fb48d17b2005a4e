#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "cpu_dispatch/kernels.h"
#include "tests/cpu_dispatch/tier_fixture.h"

namespace fedlane::cpu {
namespace {

constexpr double kEpsilon = 0x1p-23;

std::vector<double> LogSoftmax(const float* row, int64_t columns) {
  const double maximum = *std::max_element(row, row + columns);
  double sum = 0;
  for (int64_t j = 0; j < columns; ++j) sum += std::exp(row[j] - maximum);
  std::vector<double> logs(columns);
  for (int64_t j = 0; j < columns; ++j) logs[j] = row[j] - maximum - std::log(sum);
  return logs;
}

class SoftmaxTest : public TierTest {
 protected:
  static std::vector<float> Apply(RowKernel kernel, const std::vector<float>& values,
                                  int64_t columns) {
    const int64_t rows = values.size() / columns;
    const Fenced<float> in(values), out(values.size(), kSentinel);
    kernel(in.data(), rows, columns, out.data());
    kernel(in.data(), rows, columns, in.data());
    EXPECT_TRUE(AllSame(in.values(), out.values())) << "in place";
    return out.values();
  }

  void Check(const std::vector<float>& values, int64_t rows, int64_t columns) {
    SCOPED_TRACE(testing::Message() << rows << " rows of " << columns);
    const std::vector<float> softmax = Apply(kernels().softmax, values, columns);
    const std::vector<float> logs = Apply(kernels().log_softmax, values, columns);
    const Fenced<float> logits(values), loss(rows, kSentinel), gradient(values.size(), kSentinel);
    const Fenced<int32_t> labels(rows, 0);
    for (int64_t i = 0; i < rows; ++i) labels.data()[i] = inputs_.Between(0, columns - 1);
    kernels().softmax_cross_entropy(logits.data(), labels.data(), rows, columns, loss.data(),
                                    gradient.data());

    for (int64_t i = 0; i < rows; ++i) {
      const std::vector<double> expected = LogSoftmax(&values[i * columns], columns);
      for (int64_t j = 0; j < columns; ++j) {
        const int64_t e = i * columns + j;
        // A few roundings, and one of x - maximum, which grows with the logarithm.
        const double error = (4 - expected[j]) * kEpsilon, probability = std::exp(expected[j]);
        ASSERT_NEAR(logs[e], expected[j], error);
        ASSERT_NEAR(softmax[e], probability, probability * error + kSmallest);
        ASSERT_EQ(gradient.data()[e], softmax[e] - (j == labels.data()[i] ? 1.0f : 0.0f));
      }
      ASSERT_EQ(loss.data()[i], -logs[i * columns + labels.data()[i]]);
    }
  }
};

TEST_P(SoftmaxTest, AgreesWithDoublePrecision) {
  for (const int64_t columns : {1, 2, 4, 7, 8, 10, 15, 16, 17, 32, 90, 301}) {
    for (const int64_t rows : {0, 1, 5, 10, 35}) {
      for (const float limit : {3.0f, 1000.0f}) {
        Check(inputs_.Uniform(rows * columns, limit), rows, columns);
      }
    }
  }
}

TEST_P(SoftmaxTest, MinusInfinityMasksAClass) {
  const std::vector<float> logits = {-kInf, -1e30f, -kInf};
  EXPECT_TRUE(AllSame(Apply(kernels().softmax, logits, 3), {0, 1, 0}));
  EXPECT_TRUE(AllSame(Apply(kernels().log_softmax, logits, 3), {-kInf, 0, -kInf}));
}

TEST_P(SoftmaxTest, NanOrInfinitySpoilsItsOwnRowOnly) {
  constexpr int kColumns = 19;
  for (const RowKernel kernel : {kernels().softmax, kernels().log_softmax}) {
    for (const float special : {kNan, kInf}) {
      for (int position = 0; position < kColumns; ++position) {
        std::vector<float> logits = inputs_.Uniform(3 * kColumns);
        std::vector<float> expected = Apply(kernel, logits, kColumns);
        std::fill_n(&expected[kColumns], kColumns, kNan);
        logits[kColumns + position] = special;
        EXPECT_TRUE(AllSame(Apply(kernel, logits, kColumns), expected));
      }
    }
  }
}

TEST_P(SoftmaxTest, NanOrInfinitySpoilsItsOwnLossOnly) {
  constexpr int64_t kRows = 5;
  const std::vector<int32_t> labels = {0, 1, 2, 3, 4};
  for (const int64_t classes : {5, 19}) {
    for (const float special : {kNan, kInf}) {
      for (int64_t position = 0; position < classes; ++position) {
        std::vector<float> logits = inputs_.Uniform(kRows * classes), loss(kRows),
                           gradient(kRows * classes);
        logits[classes + position] = special;
        kernels().softmax_cross_entropy(logits.data(), labels.data(), kRows, classes, loss.data(),
                                        gradient.data());
        for (int64_t e = 0; e < kRows * classes; ++e) {
          EXPECT_EQ(std::isnan(loss[e / classes]), e / classes == 1);
          EXPECT_EQ(std::isnan(gradient[e]), e / classes == 1);
        }
      }
    }
  }
}

// The fence faults on a stray access, or fails the test when it dies.
TEST_P(SoftmaxTest, RowsOfNothingTouchNothing) {
  const Fenced<float> nothing(0, kSentinel);
  kernels().softmax(nothing.data(), 3, 0, nothing.data());
  kernels().log_softmax(nothing.data(), 3, 0, nothing.data());
}

FEDLANE_TEST_ON_EVERY_TIER(SoftmaxTest);

}  // namespace
}  // namespace fedlane::cpu
