#include "executor/buffer.h"

#include "absl/strings/str_cat.h"

namespace fedlane {

absl::StatusOr<Buffer> Buffer::Allocate(int64_t bytes) {
  // One spare line, because emulators read the lanes that a masked load leaves out.
  void* data = std::aligned_alloc(kAlignment, AlignUp(bytes) + kAlignment);
  if (data == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  }
  Buffer buffer;
  buffer.data_.reset(static_cast<std::byte*>(data));
  buffer.size_ = bytes;
  return buffer;
}

}  // namespace fedlane
