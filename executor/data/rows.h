#ifndef FEDLANE_EXECUTOR_DATA_ROWS_H_
#define FEDLANE_EXECUTOR_DATA_ROWS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "executor/buffer.h"
#include "executor/tensor.h"

namespace fedlane {

// A table of examples, filled once and then only read.
class Rows {
 public:
  struct FieldType {
    // One row, as a batch holds it.
    TensorType row;
    // Stored in one unsigned byte an element, and widened when a batch is gathered.
    bool narrow = false;

    int64_t stored_bytes() const { return narrow ? row.elements() : row.bytes(); }
  };

  static constexpr int64_t kMaxCount = (int64_t{1} << 31) - 1;

  // Validates the types. Each field's bytes are left for the caller to fill.
  static absl::StatusOr<Rows> Allocate(std::vector<FieldType> types, int64_t count);

  int64_t count() const { return count_; }
  const std::vector<FieldType>& types() const { return types_; }
  const Buffer& field(int index) const { return fields_[index]; }
  int64_t bytes() const;

  // Copies `count` rows of a field as four-byte elements, and returns the end of what it wrote.
  std::byte* CopyOut(int index, int64_t begin, int64_t count, std::byte* out) const;

 private:
  int64_t count_ = 0;
  std::vector<FieldType> types_;
  std::vector<Buffer> fields_;
};

// By id.
using RowTables = absl::flat_hash_map<int64_t, std::shared_ptr<const Rows>>;

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_DATA_ROWS_H_
