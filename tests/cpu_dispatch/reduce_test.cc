#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "cpu_dispatch/kernels.h"
#include "tests/cpu_dispatch/tier_fixture.h"

namespace fedlane::cpu {
namespace {

struct Shape {
  int64_t outer, extent, inner;
};

// The order that kernels.h documents.
template <class T, class Combine>
std::vector<T> Model(const std::vector<T>& in, Shape shape, T identity, Combine combine) {
  const int lane_count = shape.inner == 1 ? 16 : 1;
  std::vector<T> out;
  for (int64_t i = 0; i < shape.outer; ++i) {
    for (int64_t j = 0; j < shape.inner; ++j) {
      std::array<T, 16> lanes;
      lanes.fill(identity);
      for (int64_t p = 0; p < shape.extent; ++p) {
        T& lane = lanes[p % lane_count];
        lane = combine(lane, in[(i * shape.extent + p) * shape.inner + j]);
      }
      for (int half = lane_count / 2; half > 0; half /= 2) {
        for (int l = 0; l < half; ++l) lanes[l] = combine(lanes[l], lanes[l + half]);
      }
      out.push_back(lanes[0]);
    }
  }
  return out;
}

std::vector<Shape> Shapes() {
  std::vector<Shape> shapes = {{0, 3, 1}, {2, 3, 0}, {2, 1001, 1}};
  for (int64_t extent = 0; extent <= 35; ++extent) shapes.push_back({3, extent, 1});
  for (const int64_t extent : {0, 1, 10, 32, 67}) {
    for (const int64_t inner : {2, 7, 8, 10, 16, 33, 91}) shapes.push_back({2, extent, inner});
  }
  return shapes;
}

class ReduceTest : public TierTest {
 protected:
  template <class T>
  std::vector<T> Reduce(ReduceOp op, const std::vector<T>& values, Shape shape) {
    const Fenced<T> in(values), out(shape.outer * shape.inner, static_cast<T>(kSentinel));
    kernels().reduce[static_cast<int>(op)](in.data(), shape.outer, shape.extent, shape.inner,
                                           out.data());
    return out.values();
  }

  void CheckFloats(const std::vector<float>& in, Shape shape) {
    SCOPED_TRACE(testing::Message() << "extent " << shape.extent << ", inner " << shape.inner);
    const auto sum = [](float a, float b) { return a + b; };
    const auto max = [](float a, float b) { return std::isnan(a) || a > b ? a : b; };
    const auto min = [](float a, float b) { return std::isnan(a) || a < b ? a : b; };
    EXPECT_TRUE(AllSame(Reduce(ReduceOp::kSum, in, shape), Model(in, shape, 0.0f, sum)));
    EXPECT_TRUE(AllSame(Reduce(ReduceOp::kMax, in, shape), Model(in, shape, -kInf, max)));
    EXPECT_TRUE(AllSame(Reduce(ReduceOp::kMin, in, shape), Model(in, shape, kInf, min)));
  }
};

TEST_P(ReduceTest, FloatsFollowTheDocumentedOrder) {
  for (const Shape shape : Shapes()) {
    CheckFloats(inputs_.Uniform(shape.outer * shape.extent * shape.inner), shape);
  }
}

TEST_P(ReduceTest, ZerosOfBothSignsFollowItToo) {
  for (const Shape shape : Shapes()) {
    CheckFloats(inputs_.Uniform(shape.outer * shape.extent * shape.inner, 0), shape);
  }
}

TEST_P(ReduceTest, ASpecialValueCountsAtEveryPosition) {
  for (const float special : {kNan, kInf, -kInf}) {
    for (int position = 0; position < 38; ++position) {
      std::vector<float> in = inputs_.Uniform(38);
      in[position] = special;
      CheckFloats(in, {1, 38, 1});
      CheckFloats(in, {1, 2, 19});
    }
  }
}

TEST_P(ReduceTest, IntegersWrap) {
  const auto sum = [](int32_t a, int32_t b) { return static_cast<int32_t>(int64_t{a} + b); };
  const auto max = [](int32_t a, int32_t b) { return std::max(a, b); };
  const auto min = [](int32_t a, int32_t b) { return std::min(a, b); };
  for (const Shape shape : Shapes()) {
    const auto in = inputs_.AnyBits<int32_t>(shape.outer * shape.extent * shape.inner);
    EXPECT_EQ(Reduce(ReduceOp::kSumInt, in, shape), Model(in, shape, 0, sum));
    EXPECT_EQ(Reduce(ReduceOp::kMaxInt, in, shape), Model(in, shape, INT32_MIN, max));
    EXPECT_EQ(Reduce(ReduceOp::kMinInt, in, shape), Model(in, shape, INT32_MAX, min));
  }
}

FEDLANE_TEST_ON_EVERY_TIER(ReduceTest);

}  // namespace
}  // namespace fedlane::cpu
