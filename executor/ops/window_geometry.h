// The sliding windows of convolution and pooling, over images [batch, spatial..., channels].
#ifndef FEDLANE_EXECUTOR_OPS_WINDOW_GEOMETRY_H_
#define FEDLANE_EXECUTOR_OPS_WINDOW_GEOMETRY_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "executor/graph/op.h"
#include "executor/ops/strided_copy.h"

namespace fedlane {

// `window`, `strides`, `dilations`, `pads_before` and `pads_after`, with an entry for each spatial
// axis, and then `others`.
std::vector<AttributeSpec> WindowAttributes(std::vector<AttributeSpec> others = {});

// Checks the attributes. Returns `image` with the number of windows along each spatial axis.
absl::StatusOr<Shape> WindowedShape(const Attributes& attributes, const TensorType& image);

// Runs kernels on the windows of a padded copy of the image, so that none of them has a border
// case.
class WindowGeometry {
 public:
  // For attributes that WindowedShape accepts. A block has at most `block_pixels` windows.
  WindowGeometry(const Attributes& attributes, const Shape& image, int64_t block_pixels,
                 const cpu::Kernels& kernels);

  int64_t tap_count() const { return std::ssize(taps_); }
  int64_t block_pixels() const { return block_pixels_; }
  // It uses the start of a kernel's scratch memory.
  int64_t scratch_bytes() const { return padded_at_ + (padding_ ? AlignUp(padded_bytes_) : 0); }

  // The image with a border of `fill`.
  const float* Padded(const Operands& operands, const float* image, float fill) const;
  // Zeros in the padded image's shape, for windows to add to. Crop then leaves them in `image`.
  float* PaddedZeros(const Operands& operands, float* image) const;
  void Crop(const float* padded, float* image) const;

  // Calls visit(windows, the position of the first) for each block of windows, in order.
  template <typename Visit>
  absl::Status ForEachBlock(const Operands& operands, Visit visit) const {
    auto* corners = reinterpret_cast<int32_t*>(operands.scratch);
    for (int64_t first = 0; first < pixels_; first += block_pixels_) {
      if (operands.cancelled.load(std::memory_order_relaxed)) return CancelledStatus();
      const int64_t count = std::min(block_pixels_, pixels_ - first);
      FindCorners(first, count, corners);
      visit(cpu::Windows{channels_, corners, count, taps_.data(), tap_count()}, first);
    }
    return absl::OkStatus();
  }

 private:
  void FindCorners(int64_t first, int64_t count, int32_t* corners) const;

  int64_t channels_;
  int64_t pixels_;
  int64_t block_pixels_;
  // For the batch and each spatial axis: how many windows there are, and how far apart.
  Ints counts_, steps_;
  std::vector<int32_t> taps_;

  int64_t padded_at_, padded_bytes_;
  struct Padding {
    StridedCopy pad, crop;
  };
  std::optional<Padding> padding_;
  const cpu::Kernels* kernels_;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_OPS_WINDOW_GEOMETRY_H_
