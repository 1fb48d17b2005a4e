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

// A few consecutive images of the batch, which one thread works on.
struct Chunk {
  int64_t images;
  std::byte* scratch;
  const RunContext& context;
};

// Runs kernels on the windows of a padded copy of a chunk, so that none of them has a border case.
class WindowGeometry {
 public:
  // For attributes that WindowedShape accepts. A block has at most `block_pixels` windows, and a
  // chunk as many images as fill one block, or one image.
  WindowGeometry(const Attributes& attributes, const Shape& images, int64_t block_pixels,
                 const cpu::Kernels& kernels);

  const std::vector<int32_t>& taps() const { return taps_; }
  int64_t block_pixels() const { return block_pixels_; }
  int64_t chunk_images() const { return chunk_images_; }
  // It uses the start of a chunk's scratch memory.
  int64_t scratch_bytes() const;

  // The images with a border of `fill`.
  const float* Padded(const Chunk& chunk, const float* images, float fill) const;
  // Room for the padded images, for windows to write to. Crop then leaves the result in `images`.
  float* PaddedTarget(const Chunk& chunk, float* images) const;
  float* PaddedZeros(const Chunk& chunk, float* images) const;
  void Crop(const Chunk& chunk, const float* padded, float* images) const;

  // `count` windows from the `first` of the chunk.
  cpu::Windows Block(const Chunk& chunk, int64_t first, int64_t count) const;

  // Calls visit(windows, the position of the first) for each block of windows, in order.
  template <typename Visit>
  absl::Status ForEachBlock(const Chunk& chunk, Visit visit) const {
    const int64_t pixels = chunk.images * image_pixels_;
    for (int64_t first = 0; first < pixels; first += block_pixels_) {
      if (chunk.context.is_cancelled()) return CancelledStatus();
      visit(Block(chunk, first, std::min(block_pixels_, pixels - first)), first);
    }
    return absl::OkStatus();
  }

 private:
  int64_t channels_;
  // Windows in one image, and in one block.
  int64_t image_pixels_, block_pixels_;
  int64_t chunk_images_;
  // For the batch and each spatial axis: how many windows there are, and how far apart.
  Ints counts_, steps_;
  std::vector<int32_t> taps_;
  // The windows of a whole chunk, if they are one block.
  std::vector<int32_t> corners_;

  int64_t image_elements_, padded_elements_, padded_at_;
  struct Padding {
    StridedCopy pad, crop;
  };
  std::optional<Padding> padding_;
  const cpu::Kernels* kernels_;

  void FindCorners(int64_t first, int64_t count, int32_t* corners) const;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_OPS_WINDOW_GEOMETRY_H_
