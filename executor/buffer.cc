#include "executor/buffer.h"

#include "absl/strings/str_cat.h"

namespace fedlane {

absl::StatusOr<Buffer> Buffer::Allocate(int64_t bytes) {
  // One spare line, because emulators read the lanes that a masked load leaves out.
  // Another to align in: glibc's aligned_alloc cannot reuse the hole that an equal block left.
  void* block = std::malloc(AlignUp(bytes) + (2 * kAlignment));
  if (block == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  }
  Buffer buffer;
  buffer.block_.reset(static_cast<std::byte*>(block));
  buffer.size_ = bytes;
  return buffer;
}

}  // namespace fedlane
