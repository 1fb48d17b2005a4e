// What the kernel tests share: a fixture for each tier, fenced arrays and seeded inputs.
#ifndef FEDLANE_TESTS_CPU_DISPATCH_TIER_FIXTURE_H_
#define FEDLANE_TESTS_CPU_DISPATCH_TIER_FIXTURE_H_

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "cpu_dispatch/dispatch.h"
#include "cpu_dispatch/kernels.h"

namespace fedlane::cpu {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLargest = std::numeric_limits<float>::max();
inline constexpr float kSmallest = std::numeric_limits<float>::min();
// What an output holds before a kernel writes it.
inline constexpr float kSentinel = -12345.678f;

inline uint32_t Bits(float value) { return std::bit_cast<uint32_t>(value); }

// Equal bits, or both NaN.
inline bool Same(float a, float b) {
  return Bits(a) == Bits(b) || (std::isnan(a) && std::isnan(b));
}

inline testing::AssertionResult AllSame(const std::vector<float>& actual,
                                        const std::vector<float>& expected) {
  const auto [a, e] =
      std::mismatch(actual.begin(), actual.end(), expected.begin(), expected.end(), Same);
  if (a == actual.end() && e == expected.end()) return testing::AssertionSuccess();
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  return testing::AssertionFailure()
         << "element " << a - actual.begin() << " is " << *a << ", not " << *e;
}

// An array with an inaccessible page against one end, chosen by a seeded coin, and sentinels at the
// other, which are checked when it dies.
template <class T>
class Fenced {
 public:
  explicit Fenced(const std::vector<T>& values) : size_(values.size()) {
    static std::mt19937 coin;
    room_ = (size_ * sizeof(T) / page_ + 1) * page_;
    void* mapping = mmap(nullptr, room_ + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) std::abort();
    begin_ = static_cast<char*>(mapping) + page_;
    if (mprotect(begin_, room_, PROT_READ | PROT_WRITE) != 0) std::abort();
    const std::string sentinels = Sentinels();
    const bool at_front = coin() % 4 == 0;
    data_ = reinterpret_cast<T*>(at_front ? begin_ : begin_ + sentinels.size());
    spare_ = at_front ? begin_ + size_ * sizeof(T) : begin_;
    sentinels.copy(spare_, sentinels.size());
    std::copy(values.begin(), values.end(), data_);
  }
  Fenced(int64_t size, T value) : Fenced(std::vector<T>(size, value)) {}
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;

  ~Fenced() {
    const std::string sentinels = Sentinels();
    EXPECT_TRUE(std::string_view(spare_, sentinels.size()) == sentinels)
        << "a kernel wrote outside its operand";
    munmap(begin_ - page_, room_ + 2 * page_);
  }

  T* data() const { return data_; }
  std::vector<T> values() const { return {data_, data_ + size_}; }

 private:
  std::string Sentinels() const { return std::string(room_ - size_ * sizeof(T), '\x5a'); }

  size_t page_ = sysconf(_SC_PAGESIZE);
  size_t size_;
  size_t room_;
  char* begin_;
  char* spare_;
  T* data_;
};

class Inputs {
 public:
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool Coin() { return engine_() % 2 == 0; }

  std::vector<float> Uniform(int64_t count, float limit = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<int32_t>(engine_()) * 0x1p-31f * limit;
    return values;
  }

  // Every bit pattern is as likely as any other.
  template <class T>
  std::vector<T> AnyBits(int64_t count) {
    std::vector<T> values(count);
    for (T& value : values) value = std::bit_cast<T>(static_cast<uint32_t>(engine_()));
    return values;
  }

 private:
  std::mt19937 engine_;
};

inline const Cpu& HostCpu() {
  static const Cpu cpu = ProbeCpu();
  return cpu;
}

inline std::vector<std::string> BuiltTiers() {
  std::vector<std::string> names;
  names.reserve(HostCpu().tiers.size());
  for (const Tier& tier : HostCpu().tiers) names.push_back(tier.name);
  return names;
}

class TierTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const TierChoice choice = ChooseTier(HostCpu(), GetParam());
    if (choice.tier == nullptr) GTEST_SKIP() << choice.refusal;
    kernels_ = choice.tier->kernels;
  }

  const Kernels& kernels() const { return *kernels_; }

  Inputs inputs_;

 private:
  const Kernels* kernels_ = nullptr;
  ScopedFloatMode mode_;
};

#define FEDLANE_TEST_ON_EVERY_TIER(suite)                                 \
  INSTANTIATE_TEST_SUITE_P(Tiers, suite, testing::ValuesIn(BuiltTiers()), \
                           [](const auto& tier) { return tier.param; })

}  // namespace fedlane::cpu

#endif  // FEDLANE_TESTS_CPU_DISPATCH_TIER_FIXTURE_H_
