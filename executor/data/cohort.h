#ifndef FEDLANE_EXECUTOR_DATA_COHORT_H_
#define FEDLANE_EXECUTOR_DATA_COHORT_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace fedlane {

// One client of a packed cohort. The spans point into the packed words.
struct ClientPlan {
  int64_t position = 0;
  // Keys the client's randomness: a hash of its id, else its position.
  uint64_t key = 0;
  // How many examples it yields, for ranking only.
  int64_t examples = 0;
  // The Rows that it reads, and the size of each in bytes.
  absl::Span<const int64_t> table_ids;
  absl::Span<const int64_t> table_bytes;
  // How its rows become batches.
  absl::Span<const int64_t> pipeline;
};

// Returns the clients in rank order: most examples first, then by position.
absl::StatusOr<std::vector<ClientPlan>> ParseCohort(absl::Span<const int64_t> words);

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_DATA_COHORT_H_
