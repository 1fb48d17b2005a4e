#ifndef FEDLANE_EXECUTOR_OPS_MATMUL_H_
#define FEDLANE_EXECUTOR_OPS_MATMUL_H_

#include <algorithm>
#include <cstdint>

#include "executor/graph/op.h"

namespace fedlane {

// A matmul node as calls of the tier's kernel, each on a block of the result's rows.
class MatmulPlan {
 public:
  explicit MatmulPlan(const OpCall& call);

  int64_t columns() const { return whole_.n; }

  // Makes blocks small enough to stay in the first-level cache, if that does not slow the product.
  void PreferSmallBlocks();
  int64_t block_elements() const { return std::min(block_rows_, whole_.m) * whole_.n; }

  // Calls visit(block, the offset of its first element in the result), for the caller to give the
  // block its destination and run it.
  template <typename Visit>
  absl::Status ForEachBlock(const float* a, const float* b, const Operands& operands,
                            Visit visit) const {
    cpu::Matmul block = whole_;
    block.scratch = operands.scratch;
    for (int64_t batch = 0; batch < batches_; ++batch) {
      for (int64_t row = 0; row < whole_.m; row += block_rows_) {
        if (operands.cancelled.load(std::memory_order_relaxed)) return CancelledStatus();
        block.m = std::min(block_rows_, whole_.m - row);
        block.a.data = a + batch * whole_.m * whole_.k + row * whole_.a.row_stride;
        block.b.data = b + batch * whole_.k * whole_.n;
        visit(block, (batch * whole_.m + row) * whole_.n);
      }
    }
    return absl::OkStatus();
  }

 private:
  cpu::Matmul whole_{};
  int64_t batches_;
  int64_t block_rows_;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_OPS_MATMUL_H_
