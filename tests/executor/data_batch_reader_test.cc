#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "executor/data/batch_reader.h"
#include "executor/random.h"
#include "executor/status_macros.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace fedlane {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAreArray;

using Words = std::vector<int64_t>;
using Batches = std::vector<std::vector<int32_t>>;

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

Words Stage(StageKind kind, Words arguments = {}) {
  arguments.insert(arguments.begin(), static_cast<int64_t>(kind));
  return arguments;
}
Words operator|(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}
Words Range(int64_t count, int64_t table = 0) {
  return Stage(StageKind::kRows, {1, table, 0, count});
}
Words Shuffle(int64_t buffer, int64_t seed = 0, bool reshuffle = true, int64_t position = 0) {
  return Stage(StageKind::kShuffle, {buffer, seed, position, reshuffle});
}
Words Repeat(int64_t count) { return Stage(StageKind::kRepeat, {count}); }
Words Take(int64_t count) { return Stage(StageKind::kTake, {count}); }
Words Skip(int64_t count) { return Stage(StageKind::kSkip, {count}); }
Words Batch(int64_t size, bool drop = false) { return Stage(StageKind::kBatch, {size, drop}); }
Words Unbatch() { return Stage(StageKind::kUnbatch); }
Words Concatenate(int64_t count) { return Stage(StageKind::kConcatenate, {count}); }

// 100 rows of one field, whose elements count up from `first`.
template <typename Stored>
std::shared_ptr<const Rows> Counting(Stored first, const Shape& row) {
  Rows rows = Rows::Allocate({{{DType::kInt32, row}, sizeof(Stored) == 1}}, 100).value();
  auto* data = reinterpret_cast<Stored*>(rows.field(0).data());
  std::iota(data, data + 100 * ElementCount(row), first);
  return std::make_shared<const Rows>(std::move(rows));
}

class BatchReaderTest : public testing::Test {
 protected:
  absl::StatusOr<Batches> TryRead(const Words& pipeline, uint64_t key = 1) {
    FL_RETURN_IF_ERROR(
        reader_.Open({.table_ids = ids_, .pipeline = pipeline}, tables_, key, cancelled_));
    Batches batches;
    while (batches.size() < 1000) {
      FL_ASSIGN_OR_RETURN(const bool more, reader_.Next());
      if (!more) break;
      batches.emplace_back(reader_.size() * reader_.table().types()[0].row.elements());
      std::vector<std::byte> room(batches.back().size() * kElementBytes);
      std::memcpy(batches.back().data(), reader_.Gather(0, room.data()), room.size());
    }
    return batches;
  }
  Batches Read(const Words& pipeline, uint64_t key = 1) { return TryRead(pipeline, key).value(); }
  std::string Refusal(const Words& pipeline) {
    return std::string(TryRead(pipeline).status().message());
  }

  Words ids_ = {10, 11, 12, 13};
  RowTables tables_ = {{10, Counting<int32_t>(0, {})},
                       {11, Counting<uint8_t>(150, {})},
                       {12, Counting<int32_t>(0, {2})},
                       {13, Counting<uint8_t>(0, {19})}};
  std::atomic<bool> cancelled_ = false;
  BatchReader reader_;
};

TEST_F(BatchReaderTest, KeepsOrDropsTheShortBatch) {
  EXPECT_EQ(Read(Range(5) | Batch(2)), (Batches{{0, 1}, {2, 3}, {4}}));
  EXPECT_EQ(Read(Range(5) | Batch(2, true)), (Batches{{0, 1}, {2, 3}}));
  EXPECT_FALSE(reader_.Next().value());
}

TEST_F(BatchReaderTest, TransformsRowsAndBatchesAlike) {
  EXPECT_EQ(Read(Range(3) | Repeat(2) | Batch(4)), (Batches{{0, 1, 2, 0}, {1, 2}}));
  EXPECT_EQ(Read(Range(3) | Batch(2) | Repeat(2)), (Batches{{0, 1}, {2}, {0, 1}, {2}}));
  EXPECT_EQ(Read(Range(3) | Repeat(-1) | Skip(2) | Take(3) | Batch(9)), (Batches{{2, 0, 1}}));
  EXPECT_EQ(Read(Range(9) | Batch(2) | Skip(1) | Take(2)), (Batches{{2, 3}, {4, 5}}));
  EXPECT_EQ(Read(Range(5) | Batch(2, true) | Unbatch() | Batch(3)), (Batches{{0, 1, 2}, {3}}));
}

TEST_F(BatchReaderTest, ReadsExplicitBatchesOfDifferentShapes) {
  EXPECT_EQ(Read(Stage(StageKind::kBatches, {2, 2, 1, 2, 0, 7, 1})), (Batches{{2, 3, 4, 5}, {7}}));
}

TEST_F(BatchReaderTest, OneBatchSpansTablesOnlyIfTheirRowsAreAlike) {
  EXPECT_EQ(Read(Range(2) | Range(2, 1) | Concatenate(2) | Batch(3)),
            (Batches{{0, 1, 150}, {151}}));
  EXPECT_THAT(Refusal(Range(2) | Range(2, 2) | Concatenate(2) | Batch(3)),
              HasSubstr("different types"));
}

TEST_F(BatchReaderTest, WidensBytes) {
  std::vector<int32_t> expected(13 * 19);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_THAT(Read(Range(13, 3) | Batch(13)), ElementsAre(expected));
}

TEST_F(BatchReaderTest, ShuffleDrawsFromItsBuffer) {
  const std::vector<int32_t> sorted = Read(Range(100) | Batch(100))[0];
  const std::vector<int32_t> order = Read(Range(100) | Shuffle(5) | Batch(100))[0];
  EXPECT_NE(order, sorted);
  EXPECT_THAT(order, UnorderedElementsAreArray(sorted));
  for (int i = 0; i < 100; ++i) EXPECT_LT(order[i], i + 5);
  EXPECT_EQ(Read(Range(100) | Shuffle(1) | Batch(100))[0], sorted);
}

TEST_F(BatchReaderTest, ShuffleOfBatchesKeepsEachWhole) {
  const Batches plain = Read(Range(99) | Batch(4));
  const Batches shuffled = Read(Range(99) | Batch(4) | Shuffle(7));
  EXPECT_NE(shuffled, plain);
  EXPECT_THAT(shuffled, UnorderedElementsAreArray(plain));
}

TEST_F(BatchReaderTest, FullShuffleIsUniform) {
  std::map<std::vector<int32_t>, int> counts;
  for (int key = 0; key < 12000; ++key) ++counts[Read(Range(4) | Shuffle(4) | Batch(4), key)[0]];
  ASSERT_EQ(counts.size(), 24);
  double chi_square = 0;
  for (const auto& [order, count] : counts) chi_square += (count - 500.0) * (count - 500.0) / 500;
  // The 99.9th percentile for 23 degrees of freedom.
  EXPECT_LT(chi_square, 49.7);
}

TEST_F(BatchReaderTest, OrderFollowsKeySeedPositionAndEpoch) {
  const Words tail = Repeat(2) | Batch(50);
  const Batches epochs = Read(Range(50) | Shuffle(50) | tail);
  EXPECT_EQ(Read(Range(50) | Shuffle(50) | tail), epochs);
  EXPECT_NE(epochs[0], epochs[1]);
  EXPECT_NE(Read(Range(50) | Shuffle(50) | tail, 2), epochs);
  EXPECT_NE(Read(Range(50) | Shuffle(50, 1) | tail), epochs);
  EXPECT_NE(Read(Range(50) | Shuffle(50, 0, true, 1) | tail), epochs);
}

TEST_F(BatchReaderTest, FixedOrderFollowsTheSeedAlone) {
  const Words tail = Repeat(2) | Batch(50);
  const Batches epochs = Read(Range(50) | Shuffle(50, 3, false) | tail);
  EXPECT_EQ(epochs[0], epochs[1]);
  EXPECT_EQ(Read(Range(50) | Shuffle(50, 3, false) | tail, 2), epochs);
  EXPECT_NE(Read(Range(50) | Shuffle(50, 4, false) | tail), epochs);
}

TEST_F(BatchReaderTest, RepeatOfNothingEnds) {
  EXPECT_THAT(Read(Range(3) | Skip(3) | Repeat(-1) | Batch(2)), IsEmpty());
  EXPECT_THAT(Read(Range(3) | Batch(4, true) | Repeat(kHuge) | Repeat(-1)), IsEmpty());
}

// The pause only makes it likely that the skip has begun. The result is the same if it has not.
TEST_F(BatchReaderTest, CancellingStopsALongSkip) {
  const std::jthread canceller([this] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    cancelled_ = true;
  });
  EXPECT_TRUE(absl::IsCancelled(TryRead(Range(3) | Repeat(-1) | Skip(kHuge) | Batch(1)).status()));
}

TEST_F(BatchReaderTest, RefusesMalformedPipelines) {
  Words deep = Range(3) | Batch(1);
  for (int i = 0; i < kMaxPipelineDepth; ++i) deep = deep | Take(3);
  const std::vector<std::pair<Words, std::string>> cases = {
      {{}, "0 results"},
      {{99}, "unknown kind"},
      {Batch(2), "where there are 0"},
      {Range(3), "never batched"},
      {Range(3) | Batch(2) | Batch(2), "batched twice"},
      {Range(3) | Unbatch(), "unbatches rows"},
      {Range(3) | Range(3) | Batch(1), "2 results"},
      {Range(3) | Range(3) | Batch(1) | Concatenate(2), "rows and batches"},
      {Range(101) | Batch(1), "table of 100"},
      {Stage(StageKind::kBatches, {1, 0, kHuge, kHuge}), "table of 100"},
      {Stage(StageKind::kBatches, {kHuge}), "ends inside"},
      {Range(3, 4) | Batch(1), "table 4 of 4"},
      {Range(3) | Batch(0), "0 rows"},
      {Range(3) | Take(-1) | Batch(1), "count of -1"},
      {Range(3) | Shuffle(0) | Batch(1), "buffer of 0"},
      {Range(3) | Shuffle(kHuge) | Batch(1), "smaller buffer_size"},
      {Range(3) | Batch(1 << 20) | Shuffle(1 << 20), "smaller buffer_size"},
      {deep, "transforms deep"},
  };
  for (const auto& [pipeline, message] : cases) {
    EXPECT_THAT(Refusal(pipeline), HasSubstr(message));
    EXPECT_FALSE(reader_.Next().value());
  }
  tables_.erase(11);
  EXPECT_THAT(Refusal(Range(3) | Batch(1)), HasSubstr("id 11"));
}

TEST_F(BatchReaderTest, DamagedPipelineIsRefusedOrStaysWithinItsTables) {
  ids_ = {10};
  const Words valid = Range(9) | Shuffle(4) | Range(5) | Concatenate(2) | Batch(3) | Repeat(2) |
                      Shuffle(3) | Skip(1) | Unbatch() | Take(20) | Batch(4, true);
  const Words values = {-kHuge, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 99, 100, kHuge};
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    Words words = valid;
    words[FoldKey(trial, 0) % words.size()] = values[FoldKey(trial, 1) % values.size()];
    const absl::StatusOr<Batches> batches = TryRead(words);
    if (!batches.ok()) continue;
    ++accepted;
    for (const std::vector<int32_t>& batch : *batches) {
      ASSERT_FALSE(batch.empty());
      ASSERT_TRUE(std::ranges::all_of(batch, [](int32_t row) { return row >= 0 && row < 100; }));
    }
  }
  EXPECT_GT(accepted, 500);
}

TEST(RowsTest, RefusesWhatItCannotHold) {
  const Rows::FieldType floats = {{DType::kFloat32, {3}}};
  EXPECT_EQ(Rows::Allocate({floats, {{DType::kBool, {5}}, true}}, 2).value().bytes(), 34);
  EXPECT_FALSE(Rows::Allocate({}, 1).ok());
  EXPECT_FALSE(Rows::Allocate({floats}, -1).ok());
  EXPECT_FALSE(Rows::Allocate({floats}, Rows::kMaxCount + 1).ok());
  EXPECT_FALSE(Rows::Allocate({{floats.row, true}}, 1).ok());
  EXPECT_FALSE(Rows::Allocate({{{DType::kInt32, {-1}}}}, 1).ok());
  EXPECT_FALSE(Rows::Allocate({{{DType::kInt32, {kMaxElements}}}}, Rows::kMaxCount).ok());
}

}  // namespace
}  // namespace fedlane
