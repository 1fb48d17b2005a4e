#ifndef FEDLANE_EXECUTOR_OPS_STRIDED_COPY_H_
#define FEDLANE_EXECUTOR_OPS_STRIDED_COPY_H_

#include <cstdint>
#include <vector>

#include "cpu_dispatch/kernels.h"
#include "executor/graph/attributes.h"

namespace fedlane {

// Element (i, j, ...) is at offset + i * strides[0] + j * strides[1] + ...
struct Placement {
  int64_t offset = 0;
  Ints strides;
};

Placement RowMajor(const Shape& shape);

// Copies the elements of `shape` from one placement to another.
class StridedCopy {
 public:
  StridedCopy(const Shape& shape, const Placement& from, const Placement& to,
              const cpu::Kernels& kernels);

  void Run(const void* from, void* to) const;

  // Copies `count` elements, from the `begin`th in row-major order, to the start of `to`. For a
  // copy whose destination is row-major and whose source keeps the order of the axes.
  void RunRange(const void* from, int64_t begin, int64_t count, void* to) const;

 private:
  struct Axis {
    int64_t extent, from, to;
  };

  void CopyAxes(size_t first, const int32_t* from, int32_t* to) const;

  // Neighbours that run on in both placements are merged. Never empty.
  std::vector<Axis> axes_;
  int64_t from_offset_, to_offset_;
  // Whether the last two axes are a matrix to transpose.
  bool transposes_ = false;
  const cpu::Kernels* kernels_;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_OPS_STRIDED_COPY_H_
