#include "executor/ops/strided_copy.h"

#include <algorithm>
#include <cstring>

namespace fedlane {
namespace {

void CopyRun(const cpu::Kernels& kernels, const int32_t* from, int64_t from_stride, int32_t* to,
             int64_t to_stride, int64_t count) {
  if (to_stride == 1 && (from_stride == 0 || from_stride == 1) && count >= 8) {
    const cpu::MapOperand source{from, from_stride == 0};
    kernels.map[static_cast<int>(cpu::MapOp::kCopy)](&source, to, count);
    return;
  }
  // The elements may be floats.
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, kElementBytes);
  }
}

}  // namespace

Placement RowMajor(const Shape& shape) {
  Placement placement{.strides = Ints(shape.size())};
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    placement.strides[axis] = stride;
    stride *= shape[axis];
  }
  return placement;
}

StridedCopy::StridedCopy(const Shape& shape, const Placement& from, const Placement& to,
                         const cpu::Kernels& kernels)
    : from_offset_(from.offset), to_offset_(to.offset), kernels_(&kernels) {
  if (ElementCount(shape) == 0) {
    axes_ = {{0, 1, 1}};
    from_offset_ = to_offset_ = 0;
    return;
  }
  for (size_t i = 0; i < shape.size(); ++i) {
    const Axis axis{shape[i], from.strides[i], to.strides[i]};
    if (axis.extent == 1) continue;
    if (!axes_.empty() && axes_.back().from == axis.from * axis.extent &&
        axes_.back().to == axis.to * axis.extent) {
      axes_.back() = {axes_.back().extent * axis.extent, axis.from, axis.to};
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_ = {{1, 1, 1}};

  const auto last = axes_.end() - 1;
  const auto dense = std::find_if(axes_.begin(), last, [](Axis axis) { return axis.from == 1; });
  transposes_ = dense != last && last->to == 1 && last->from > 1;
  if (transposes_) std::rotate(dense, dense + 1, last);
}

void StridedCopy::Run(const void* from, void* to) const {
  CopyAxes(0, static_cast<const int32_t*>(from) + from_offset_,
           static_cast<int32_t*>(to) + to_offset_);
}

void StridedCopy::CopyAxes(size_t first, const int32_t* from, int32_t* to) const {
  const Axis& axis = axes_[first];
  if (first + 1 == axes_.size()) {
    CopyRun(*kernels_, from, axis.from, to, axis.to, axis.extent);
  } else if (transposes_ && first + 2 == axes_.size()) {
    kernels_->transpose(from, axes_.back().extent, axis.extent, axes_.back().from, to, axis.to);
  } else {
    for (int64_t i = 0; i < axis.extent; ++i) {
      CopyAxes(first + 1, from + i * axis.from, to + i * axis.to);
    }
  }
}

void StridedCopy::RunRange(const void* from, int64_t begin, int64_t count, void* to) const {
  const int last = static_cast<int>(axes_.size()) - 1;
  int64_t index[kMaxRank] = {};
  int64_t offset = from_offset_;
  for (int axis = last; begin > 0; --axis) {
    index[axis] = begin % axes_[axis].extent;
    begin /= axes_[axis].extent;
    offset += index[axis] * axes_[axis].from;
  }
  for (int64_t done = 0; done < count;) {
    const int64_t run = std::min(count - done, axes_[last].extent - index[last]);
    CopyRun(*kernels_, static_cast<const int32_t*>(from) + offset, axes_[last].from,
            static_cast<int32_t*>(to) + done, 1, run);
    done += run;
    offset -= index[last] * axes_[last].from;
    index[last] = 0;
    for (int axis = last - 1; axis >= 0; --axis) {
      offset += axes_[axis].from;
      if (++index[axis] < axes_[axis].extent) break;
      offset -= index[axis] * axes_[axis].from;
      index[axis] = 0;
    }
  }
}

}  // namespace fedlane
