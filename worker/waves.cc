#include "worker/waves.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "worker/cache.h"

namespace fedlane::worker {

int64_t RowBytes(const ClientPlan& client) {
  int64_t total = 0;
  for (const int64_t bytes : client.table_bytes) {
    if (bytes < 0 || __builtin_add_overflow(total, bytes, &total)) return INT64_MAX;
  }
  return total;
}

Wave NextWave(absl::Span<const ClientPlan> clients, int64_t budget) {
  Wave wave;
  absl::flat_hash_set<int64_t> seen;
  // Most clients have one table, and most cohorts are one wave.
  const size_t expected =
      std::min<size_t>(clients.size(), std::max<int64_t>(budget, 0) / Cache::kEntryBytes);
  seen.reserve(expected);
  wave.tables.reserve(expected);
  int64_t bytes = 0;
  size_t count = 0;
  for (const ClientPlan& client : clients) {
    const size_t tables_before = wave.tables.size();
    for (size_t i = 0; i < client.table_ids.size(); ++i) {
      if (!seen.insert(client.table_ids[i]).second) continue;
      wave.tables.push_back({client.table_ids[i], client.table_bytes[i]});
      bytes += client.table_bytes[i] + Cache::kEntryBytes;
    }
    if (count > 0 && bytes > budget && wave.tables.size() > tables_before) {
      wave.tables.resize(tables_before);
      break;
    }
    ++count;
  }
  wave.clients = clients.first(count);
  return wave;
}

}  // namespace fedlane::worker
