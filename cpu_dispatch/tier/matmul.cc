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

// A packed block of b fills about half of a 512 KB second-level cache.
constexpr int64_t kBlockRows = 288;
constexpr int64_t kBlockDepth = 288;
constexpr int64_t kBlockColumns = 192;
// The last block of columns may be this much wider, so that no sliver is left.
constexpr int64_t kExtraColumns = 64;
constexpr int64_t kPackedStrips = 8;

// The limits for streaming b.
constexpr int64_t kStreamingRows = 32;
constexpr int64_t kMinStreamedDepth = 8;
constexpr int64_t kMaxStreamedDepth = 64;

// What the first-level cache holds, and what can be expected in the second.
constexpr int64_t kResidentFloats = 8 << 10;
constexpr int64_t kCachedFloats = 32 << 10;
constexpr int64_t kMinPrefetchedDepth = 64;
// Rows that are a multiple of this apart evict each other from the first.
constexpr int64_t kThrashingStride = 512;

struct Scratch {
  float a[kBlockDepth * kPackedStrips * RoundUp(kMaxTileRows, kLanes)];
  float b[kBlockDepth * (kBlockColumns + kExtraColumns)];
  float sums[(kBlockRows + kMaxTileRows) * (kBlockColumns + kExtraColumns)];
};
static_assert(sizeof(Scratch) <= kMatmulScratchBytes);

// The size of equal parts of `total`, as few as `limit` allows.
HWY_INLINE int64_t EvenPart(int64_t total, int64_t limit) {
  return total <= limit ? total : DivideUp(total, DivideUp(total, limit));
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
};

// In half cycles for one step of k: a tile waits for its arithmetic, its loads or their latency.
constexpr int64_t TileCost(int64_t rows, int64_t vectors) {
  return vectors == 0 ? 0 : Larger(Larger(rows * vectors, rows + vectors + 1), 8) + 1;
}

HWY_INLINE Tiling ChooseTiling(int64_t m, int64_t total_vectors) {
  if (total_vectors == 1) return {EvenPart(m, MaxTileRows(1)), 1, 0};
  Tiling best = {};
  int64_t best_cost = INT64_MAX;
  FEDLANE_UNROLL
  for (int vectors = 2; vectors <= kMaxTileVectors; ++vectors) {
    if (vectors > total_vectors) break;
    const int64_t rows = EvenPart(m, MaxTileRows(vectors)), lead = total_vectors % vectors;
    const int64_t cost = DivideUp(m, MaxTileRows(vectors)) *
                         (total_vectors / vectors * TileCost(rows, vectors) + TileCost(rows, lead));
    if (cost < best_cost) {
      best = {rows, vectors, lead};
      best_cost = cost;
    }
  }
  return best;
}

// Copies from[depth, columns] into consecutive panels of `width` columns, whose rows are padded to
// whole vectors.
void PackPanels(MatrixView from, int64_t depth, int64_t columns, int64_t width, float* to) {
  const int64_t padded = RoundUp(width, kLanes), panel_size = depth * padded;
  if (from.column_stride == 1 || columns == 1) {
    constexpr int64_t kRowsAhead = 16;
    for (int64_t p = 0; p < depth; ++p, from.data += from.row_stride, to += padded) {
      float* panel = to;
      for (int64_t first = 0; first < columns; first += width, panel += panel_size) {
        for (int64_t j = 0; j < width && first + j < columns; j += kLanes) {
          Prefetch(from.data, kRowsAhead * from.row_stride + first + j);
          hn::Store(LoadUpTo(from.data + first + j, columns - first - j), kFloats, panel + j);
        }
      }
    }
    return;
  }
  for (int64_t first = 0; first < columns; first += width, to += panel_size) {
    const int64_t count = Smaller(width, columns - first);
    if (from.row_stride == 1) {
      Transpose(Offset(from, 0, first).data, count, depth, from.column_stride, to, padded);
      continue;
    }
    for (int64_t p = 0; p < depth; ++p) {
      for (int64_t j = 0; j < count; ++j) to[p * padded + j] = *Offset(from, p, first + j).data;
    }
  }
}

// The largest power of two in a stride. Rows this far apart share a few of the cache's sets.
constexpr int64_t Alignment(int64_t stride) { return stride & -stride; }

enum class BAccess {
  // In place, from the first-level cache.
  kResident,
  // In place, a few rows at a time: it is used too few times to repay a copy.
  kStreamed,
  kPacked,
};

HWY_INLINE BAccess ChooseBAccess(const Matmul& product) {
  const MatrixView& b = product.b;
  if (b.column_stride != 1 || product.n < kLanes) return BAccess::kPacked;
  if (product.k * Larger(b.row_stride, -b.row_stride) <= kResidentFloats) return BAccess::kResident;
  const int64_t most_rows =
      Alignment(b.row_stride) >= kThrashingStride ? kStreamingRows / 2 : kStreamingRows;
  return product.m <= most_rows ? BAccess::kStreamed : BAccess::kPacked;
}

// Columns [first, first + columns) of a product: all of them, or at least a vector's worth.
class ColumnBlock {
 public:
  HWY_INLINE ColumnBlock(const Matmul& product, BAccess b_access, int64_t first, int64_t columns)
      : product_(product),
        scratch_(*static_cast<Scratch*>(product.scratch)),
        first_(first),
        columns_(columns),
        tiling_(ChooseTiling(Smaller(product.m, kBlockRows), DivideUp(columns, kLanes))),
        pack_b_(b_access == BAccess::kPacked) {
    if (b_access == BAccess::kStreamed) {
      const int64_t depth =
          Larger(kResidentFloats / 2 / Alignment(product.b.row_stride), kMinStreamedDepth);
      depth_ = EvenPart(product.k, Smaller(depth, kMaxStreamedDepth));
      ahead_ = Ahead::kB;
      return;
    }
    depth_ = EvenPart(product.k, kBlockDepth);
    if (depth_ < kMinPrefetchedDepth || product.m * product.k <= kCachedFloats) return;
    pack_a_ = product.a.row_stride == 1 && Alignment(product.a.column_stride) >= kThrashingStride;
    if (product.a.column_stride == 1) ahead_ = Ahead::kA;
  }

  HWY_INLINE void Multiply() {
    const int64_t m = product_.m, k = product_.k;
    // Only suspended sums limit a block's rows.
    int64_t block_rows = m;
    if (depth_ < k && m > kBlockRows) {
      block_rows = RoundUp(EvenPart(m, kBlockRows - kMaxTileRows), tiling_.rows);
    }
    for (int64_t row = 0; row < m; row += block_rows) {
      int64_t p = 0;
      do {
        MultiplyBlock(row, Smaller(block_rows, m - row), p, Smaller(depth_, k - p));
        p += depth_;
      } while (p < k);
    }
  }

 private:
  // The first strip of a block, over `columns` columns from `column`, in panels of `vectors`.
  HWY_INLINE Strip FirstStrip(int64_t row, int64_t p, int64_t depth, int64_t column,
                              int64_t columns, int64_t vectors) const {
    const int64_t width = vectors * kLanes;
    const MatrixView b = Offset(product_.b, p, first_ + column);
    float* packed = scratch_.b + column * depth;
    if (pack_b_) PackPanels(b, depth, columns, width, packed);
    float* sums = scratch_.sums + column * tiling_.rows;
    const int64_t offset = row * product_.c_row_stride + first_ + column;
    return {
        .depth = depth,
        .columns = columns,
        .a = Offset(product_.a, row, p),
        .b = pack_b_ ? packed : b.data,
        .b_row_stride = pack_b_ ? width : b.row_stride,
        .b_panel_stride = pack_b_ ? width * depth : width,
        .ahead = ahead_,
        .resume = p > 0 ? sums : nullptr,
        .suspend = p + depth < product_.k ? sums : nullptr,
        .c = product_.c + offset,
        .c_row_stride = product_.c_row_stride,
        .bias = product_.bias == nullptr ? nullptr : product_.bias + first_ + column,
        .relu = product_.relu,
        .addend = product_.addend == nullptr ? nullptr : product_.addend + offset,
        .scale = product_.scale,
    };
  }

  HWY_INLINE void MoveDown(Strip& strip) const {
    const int64_t sums = tiling_.rows * RoundUp(columns_, kLanes);
    if (strip.resume != nullptr) strip.resume += sums;
    if (strip.suspend != nullptr) strip.suspend += sums;
    strip.a.data += tiling_.rows * strip.a.row_stride;
    strip.c += tiling_.rows * strip.c_row_stride;
    if (strip.addend != nullptr) strip.addend += tiling_.rows * strip.c_row_stride;
  }

  // Row i onwards of a block of a, which is packed several strips at a time.
  MatrixView PackedStrip(MatrixView block, int64_t block_rows, int64_t i, int64_t depth) {
    const int64_t index = i / tiling_.rows % kPackedStrips;
    if (index == 0) {
      PackPanels({Offset(block, i, 0).data, block.column_stride, block.row_stride}, depth,
                 Smaller(block_rows - i, kPackedStrips * tiling_.rows), tiling_.rows, scratch_.a);
    }
    const int64_t padded = RoundUp(tiling_.rows, kLanes);
    return {scratch_.a + index * depth * padded, 1, padded};
  }

  HWY_INLINE void MultiplyBlock(int64_t row, int64_t block_rows, int64_t p, int64_t depth) {
    const int64_t lead_columns = tiling_.lead_vectors * kLanes;
    Strip lead;  // Set only if there is an odd panel.
    if (lead_columns > 0) lead = FirstStrip(row, p, depth, 0, lead_columns, tiling_.lead_vectors);
    Strip rest = FirstStrip(row, p, depth, lead_columns, columns_ - lead_columns, tiling_.vectors);
    for (int64_t i = 0;;) {
      const int64_t rows = Smaller(tiling_.rows, block_rows - i);
      if (pack_a_) lead.a = rest.a = PackedStrip(Offset(product_.a, row, p), block_rows, i, depth);
      if (lead_columns > 0) FindStripKernel(rows, tiling_.lead_vectors)(lead);
      FindStripKernel(rows, tiling_.vectors)(rest);
      i += rows;
      if (i == block_rows) return;
      if (lead_columns > 0) MoveDown(lead);
      MoveDown(rest);
    }
  }

  const Matmul& product_;
  Scratch& scratch_;
  int64_t first_;
  int64_t columns_;
  Tiling tiling_;
  bool pack_b_;
  bool pack_a_ = false;
  Ahead ahead_ = Ahead::kNeither;
  int64_t depth_;
};

}  // namespace

void MultiplyMatrices(const Matmul& product) {
  if (product.m == 0) return;
  const BAccess b_access = ChooseBAccess(product);
  for (int64_t first = 0; first < product.n;) {
    const int64_t left = product.n - first;
    const int64_t columns = left <= kBlockColumns + kExtraColumns ? left : kBlockColumns;
    ColumnBlock(product, b_access, first, columns).Multiply();
    first += columns;
  }
}

}  // namespace fedlane::cpu::FEDLANE_TIER
