#ifndef FEDLANE_WORKER_CACHE_H_
#define FEDLANE_WORKER_CACHE_H_

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <variant>

#include "absl/container/flat_hash_map.h"

namespace fedlane {
struct CompiledRound;
struct CompiledStep;
class Rows;
}  // namespace fedlane

namespace fedlane::worker {

// Programs, steps and rows by id. An entry is pinned while anyone else holds its pointer.
// Thread-safe.
class Cache {
 public:
  using Item = std::variant<std::shared_ptr<const CompiledRound>,
                            std::shared_ptr<const CompiledStep>, std::shared_ptr<const Rows>>;

  // Added to each entry's size, so that very many small ones stay within the budget too.
  static constexpr int64_t kEntryBytes = 512;

  explicit Cache(int64_t budget) : budget_(budget) {}

  int64_t budget() const { return budget_; }
  int64_t bytes() const;

  // Null unless `id` names a T.
  template <typename T>
  std::shared_ptr<const T> Find(int64_t id) {
    Item item = FindItem(id);
    auto* found = std::get_if<std::shared_ptr<const T>>(&item);
    return found == nullptr ? nullptr : std::move(*found);
  }

  // Replaces whatever had that id, and evicts nothing.
  void Insert(int64_t id, Item item, int64_t bytes);
  void Erase(int64_t id);

  // Evicts, least recently used first, until `incoming` more bytes fit or all the rest is pinned.
  void MakeRoom(int64_t incoming);

 private:
  struct Entry {
    int64_t id;
    Item item;
    int64_t bytes;
  };
  using Entries = std::list<Entry>;

  Item FindItem(int64_t id);
  // Moves an entry to `removed`, which the caller frees after unlocking: that can take long.
  void Remove(int64_t id, Entries& removed);

  const int64_t budget_;
  mutable std::mutex mutex_;
  // The least recently used is first.
  Entries entries_;
  absl::flat_hash_map<int64_t, Entries::iterator> by_id_;
  int64_t bytes_ = 0;
};

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_CACHE_H_
