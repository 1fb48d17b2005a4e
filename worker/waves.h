// Cuts a cohort into waves whose rows fit in memory together.
#ifndef FEDLANE_WORKER_WAVES_H_
#define FEDLANE_WORKER_WAVES_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "executor/data/cohort.h"

namespace fedlane::worker {

struct Wave {
  struct Table {
    int64_t id;
    int64_t bytes;
  };

  absl::Span<const ClientPlan> clients;
  // Each once, however many of the clients read it.
  std::vector<Table> tables;
};

// The size of a client's rows as the cohort declares it, or INT64_MAX if that makes no sense.
int64_t RowBytes(const ClientPlan& client);

// As many of the first `clients` as fit in `budget` bytes of cache, and at least one. RowBytes must
// have been checked for each.
Wave NextWave(absl::Span<const ClientPlan> clients, int64_t budget);

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_WAVES_H_
