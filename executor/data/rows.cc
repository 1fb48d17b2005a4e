#include "executor/data/rows.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "executor/status_macros.h"

namespace fedlane {
namespace {

void Widen(const uint8_t* __restrict from, int64_t count, uint8_t largest, int32_t* __restrict to) {
  // Blocks of a fixed length are what the compiler vectorises at -O2.
  constexpr int kBlock = 16;
  int64_t i = 0;
  for (; i + kBlock <= count; i += kBlock) {
    for (int j = 0; j < kBlock; ++j) to[i + j] = std::min(from[i + j], largest);
  }
  for (; i < count; ++i) to[i] = std::min(from[i], largest);
}

}  // namespace

absl::StatusOr<Rows> Rows::Allocate(std::vector<FieldType> types, int64_t count) {
  FL_REQUIRE(!types.empty(), "a table of rows has no fields");
  FL_REQUIRE(count >= 0 && count <= kMaxCount, "a table has ", count, " rows; the limit is ",
             kMaxCount);
  Rows rows;
  rows.count_ = count;
  for (const FieldType& type : types) {
    FL_RETURN_IF_ERROR(type.row.Validate());
    FL_REQUIRE(!type.narrow || type.row.dtype != DType::kFloat32,
               "a float32 field cannot be stored in one byte an element");
    FL_REQUIRE(count == 0 || type.stored_bytes() <= std::numeric_limits<int64_t>::max() / 2 / count,
               count, " rows of ", type.row.Text(), " cannot be addressed");
    FL_ASSIGN_OR_RETURN(Buffer field, Buffer::Allocate(count * type.stored_bytes()));
    rows.fields_.push_back(std::move(field));
  }
  rows.types_ = std::move(types);
  return rows;
}

int64_t Rows::bytes() const {
  int64_t total = 0;
  for (const Buffer& field : fields_) total += field.size();
  return total;
}

std::byte* Rows::CopyOut(int index, int64_t begin, int64_t count, std::byte* out) const {
  const FieldType& type = types_[index];
  const int64_t width = type.row.elements();
  const int64_t elements = count * width;
  if (elements == 0) return out;
  const std::byte* stored = fields_[index].data();
  if (type.narrow) {
    Widen(reinterpret_cast<const uint8_t*>(stored) + begin * width, elements,
          type.row.dtype == DType::kBool ? 1 : 255, reinterpret_cast<int32_t*>(out));
  } else {
    std::memcpy(out, stored + begin * width * kElementBytes, elements * kElementBytes);
  }
  return out + elements * kElementBytes;
}

}  // namespace fedlane
