// Cuts a matrix product into blocks that suit the caches, and each block into strips.
//
// k is cut by suspending the sums in scratch memory and resuming them, so no choice made here
// changes a result.
#include <cstdint>

#include "cpu_dispatch/kernels.h"
#include "cpu_dispatch/tier/entry_points.h"
#include "cpu_dispatch/tier/matmul_strip.h"
#include "cpu_dispatch/tier/simd.h"

namespace fedlane::cpu::FEDLANE_TIER {
namespace {

constexpr int64_t kBlockRows = 240;
// A multiple of every tile's width.
constexpr int64_t kBlockColumns = 192;
// Up to this many columns are still one block.
constexpr int64_t kMaxBlockColumns = 256;
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kPackedRows = 48;
// What stays in the first-level cache beside the other operands.
constexpr int64_t kResidentFloats = 4096;
// With no more rows than this, b is used too few times to repay copying it.
constexpr int64_t kStreamingRows = 32;

struct Scratch {
  float b[kBlockDepth * (kMaxBlockColumns + kMaxTileVectors * kLanes)];
  float sums[kBlockRows * kMaxBlockColumns];
  float a[kBlockDepth * (kPackedRows + kLineFloats)];
};
static_assert(sizeof(Scratch) <= kMatmulScratchBytes);

// The size of equal parts of `total`, as few as `limit` allows.
HWY_INLINE int64_t EvenPart(int64_t total, int64_t limit) {
  if (total <= limit) return total;
  const auto whole = static_cast<uint64_t>(total);
  const uint64_t parts = (whole + limit - 1) / limit;
  return static_cast<int64_t>((whole + parts - 1) / parts);
}

MatrixView Offset(MatrixView view, int64_t row, int64_t column) {
  view.data += row * view.row_stride + column * view.column_stride;
  return view;
}

// How a block's columns are cut into panels. An odd one comes first, so that the last has room for
// an overlapping vector.
struct Tiling {
  int64_t rows;
  int64_t vectors;
  int64_t lead_vectors;
  int64_t total_vectors;
};

// In half cycles for one step of k: a tile waits for its arithmetic, its loads or their latency.
constexpr int64_t TileCost(int64_t rows, int64_t vectors) {
  return vectors == 0 ? 0 : Larger(Larger(rows * vectors, rows + vectors + 1), 8) + 1;
}

template <int kVectors = 1>
HWY_INLINE Tiling ChooseTiling(int64_t m, int64_t vectors, Tiling best = {},
                               int64_t best_cost = INT64_MAX) {
  if constexpr (kVectors > kMaxTileVectors) {
    return best;
  } else {
    if (kVectors > vectors) return best;
    if (kVectors > 1 || vectors == 1) {
      const int64_t strips = DivideUp(m, MaxTileRows(kVectors));
      const int64_t rows = EvenPart(m, MaxTileRows(kVectors)), lead = vectors % kVectors;
      const int64_t cost =
          strips * (vectors / kVectors * TileCost(rows, kVectors) + TileCost(rows, lead));
      if (cost < best_cost) {
        best = {rows, kVectors, lead, vectors};
        best_cost = cost;
      }
    }
    return ChooseTiling<kVectors + 1>(m, vectors, best, best_cost);
  }
}

// Copies from[depth, columns] into rows of `width` floats.
void Pack(MatrixView from, int64_t depth, int64_t columns, float* to, int64_t width) {
  if (from.column_stride == 1 || columns == 1) {
    for (int64_t p = 0; p < depth; ++p, from.data += from.row_stride, to += width) {
      for (int64_t j = 0; j < columns; j += kLanes) {
        hn::Store(LoadUpTo(from.data + j, columns - j), kFloats, to + j);
      }
    }
  } else if (from.row_stride == 1) {
    Transpose(from.data, columns, depth, from.column_stride, to, width);
  } else {
    for (int64_t p = 0; p < depth; ++p) {
      for (int64_t j = 0; j < columns; ++j) to[p * width + j] = *Offset(from, p, j).data;
    }
  }
}

// Columns [first, first + columns) of a product.
class ColumnBlock {
 public:
  ColumnBlock(const Matmul& product, int64_t first, int64_t columns)
      : product_(product),
        scratch_(*static_cast<Scratch*>(product.scratch)),
        first_(first),
        columns_(columns),
        tiling_(ChooseTiling(Smaller(product.m, kBlockRows), DivideUp(columns, kLanes))),
        lead_(tiling_.lead_vectors * kLanes),
        width_(tiling_.vectors * kLanes) {
    const bool in_rows = product.b.column_stride == 1 && columns >= kLanes;
    const bool small = product.k * product.b.row_stride <= 2 * kResidentFloats;
    pack_b_ = !in_rows || (product.m > kStreamingRows && !small);
    if (!pack_b_ && !small) {
      // Few rows at a time, so that b is read almost in order, and from the cache by later strips.
      depth_ = Smaller(Larger(kResidentFloats / columns, 16), product.k);
    } else {
      depth_ = EvenPart(product.k, kBlockDepth);
    }
  }

  void Multiply() {
    const int64_t m = product_.m, k = product_.k;
    const int64_t block_rows = depth_ == k ? m : EvenPart(m, kBlockRows);
    for (int64_t row = 0; row < m; row += block_rows) {
      int64_t p = 0;
      do {
        MultiplyBlock(row, Smaller(block_rows, m - row), p, Smaller(depth_, k - p));
        p += depth_;
      } while (p < k);
    }
  }

 private:
  void PackPanels(MatrixView b, int64_t depth) {
    float* to = scratch_.b;
    if (lead_ > 0) Pack(b, depth, lead_, to, lead_);
    for (int64_t j = lead_; j < columns_; j += width_) {
      Pack(Offset(b, 0, j), depth, Smaller(width_, columns_ - j), to + j * depth, width_);
    }
  }

  // The part of a strip that starts at `column` of this block, but for its rows.
  HWY_INLINE Strip Describe(int64_t p, int64_t depth, int64_t column, int64_t columns,
                            int64_t width) const {
    const MatrixView b = Offset(product_.b, p, first_ + column);
    return {
        .depth = depth,
        .columns = columns,
        .b = pack_b_ ? scratch_.b + column * depth : b.data,
        .b_row_stride = pack_b_ ? width : b.row_stride,
        .b_panel_stride = pack_b_ ? width * depth : width,
        .b_lookahead = pack_b_ ? 16 * width : depth * b.row_stride,
        .c_row_stride = product_.c_row_stride,
        .bias = product_.bias == nullptr ? nullptr : product_.bias + first_ + column,
        .relu = product_.relu,
        .scale = product_.scale,
    };
  }

  void MultiplyBlock(int64_t first_row, int64_t block_rows, int64_t p, int64_t depth) {
    if (pack_b_) PackPanels(Offset(product_.b, p, first_), depth);
    Strip lead = Describe(p, depth, 0, lead_, lead_);
    Strip rest = Describe(p, depth, lead_, columns_ - lead_, width_);
    for (int64_t i = 0; i < block_rows; i += tiling_.rows) {
      const int64_t rows = Smaller(tiling_.rows, block_rows - i);
      const auto run = [&](Strip& strip, int64_t column, int64_t vectors) FEDLANE_INLINE_LAMBDA {
        const int64_t offset = (first_row + i) * product_.c_row_stride + first_ + column;
        const int64_t sums = i * tiling_.total_vectors * kLanes + rows * column;
        strip.a = Offset(product_.a, first_row + i, p);
        strip.resume = p > 0 ? scratch_.sums + sums : nullptr;
        strip.suspend = p + depth < product_.k ? scratch_.sums + sums : nullptr;
        strip.c = product_.c + offset;
        strip.addend = product_.addend == nullptr ? nullptr : product_.addend + offset;
        FindStripKernel(rows, vectors)(strip);
      };
      if (lead_ > 0) run(lead, 0, tiling_.lead_vectors);
      run(rest, lead_, tiling_.vectors);
    }
  }

  const Matmul& product_;
  Scratch& scratch_;
  int64_t first_;
  int64_t columns_;
  Tiling tiling_;
  int64_t lead_;
  int64_t width_;
  bool pack_b_;
  int64_t depth_;
};

}  // namespace

void MultiplyMatrices(const Matmul& product) {
  if (product.m == 0) return;
  for (int64_t first = 0; first < product.n;) {
    const int64_t left = product.n - first;
    const int64_t columns = left <= kMaxBlockColumns ? left : kBlockColumns;
    ColumnBlock(product, first, columns).Multiply();
    first += columns;
  }
}

}  // namespace fedlane::cpu::FEDLANE_TIER
