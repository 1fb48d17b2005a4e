#include "worker/cache.h"

#include <utility>

namespace fedlane::worker {

int64_t Cache::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

Cache::Item Cache::FindItem(int64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return {};
  entries_.splice(entries_.end(), entries_, found->second);
  return found->second->item;
}

void Cache::Insert(int64_t id, Item item, int64_t bytes) {
  Entries removed;
  const std::lock_guard lock(mutex_);
  Remove(id, removed);
  by_id_[id] = entries_.insert(entries_.end(), {id, std::move(item), bytes + kEntryBytes});
  bytes_ += entries_.back().bytes;
}

void Cache::Erase(int64_t id) {
  Entries removed;
  const std::lock_guard lock(mutex_);
  Remove(id, removed);
}

void Cache::MakeRoom(int64_t incoming) {
  Entries removed;
  const std::lock_guard lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end() && bytes_ + incoming > budget_;) {
    const Entry& entry = *next++;
    const bool pinned =
        std::visit([](const auto& item) { return item.use_count() > 1; }, entry.item);
    if (!pinned) Remove(entry.id, removed);
  }
}

void Cache::Remove(int64_t id, Entries& removed) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return;
  bytes_ -= found->second->bytes;
  removed.splice(removed.end(), entries_, found->second);
  by_id_.erase(found);
}

}  // namespace fedlane::worker
