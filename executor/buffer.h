#ifndef FEDLANE_EXECUTOR_BUFFER_H_
#define FEDLANE_EXECUTOR_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "absl/status/statusor.h"

namespace fedlane {

inline constexpr int64_t kAlignment = 64;

constexpr int64_t AlignUp(int64_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// Uninitialised bytes, aligned to a cache line.
class Buffer {
 public:
  Buffer() = default;

  // Fails with ResourceExhausted.
  static absl::StatusOr<Buffer> Allocate(int64_t bytes);

  std::byte* data() const {
    return block_.get() + (-reinterpret_cast<uintptr_t>(block_.get()) % kAlignment);
  }
  int64_t size() const { return size_; }

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };
  std::unique_ptr<std::byte, Free> block_;
  int64_t size_ = 0;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_BUFFER_H_
