#include "worker/cache.h"

#include <utility>

namespace fedlane::worker {

int64_t Cache::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

std::vector<const Cache::Item*> Cache::Touch(absl::Span<const int64_t> ids) {
  constexpr size_t kLookAhead = 8;
  std::vector<const Item*> items(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) entries_.prefetch(ids[i + kLookAhead]);
    const auto found = entries_.find(ids[i]);
    if (found == entries_.end()) continue;
    found->second.used = ++clock_;
    items[i] = &found->second.item;
    // make_shared puts the reference count just before the object.
    const auto prefetch = [](const auto& item) {
      __builtin_prefetch(reinterpret_cast<const char*>(item.get()) - sizeof(int64_t));
    };
    std::visit(prefetch, *items[i]);
  }
  return items;
}

void Cache::Insert(int64_t id, Item item, int64_t bytes) {
  std::vector<Item> removed;
  const std::lock_guard lock(mutex_);
  Remove(id, removed);
  const int64_t now = ++clock_;
  entries_.emplace(id, Entry{std::move(item), bytes + kEntryBytes, now, now});
  queue_.emplace_hint(queue_.end(), now, id);
  bytes_ += bytes + kEntryBytes;
}

void Cache::Erase(int64_t id) {
  std::vector<Item> removed;
  const std::lock_guard lock(mutex_);
  Remove(id, removed);
}

void Cache::MakeRoom(int64_t incoming) {
  std::vector<Item> removed;
  const std::lock_guard lock(mutex_);
  for (auto next = queue_.begin(); next != queue_.end() && bytes_ + incoming > budget_;) {
    const auto [queued, id] = *next;
    Entry& entry = entries_.at(id);
    if (entry.used != queued) {
      queue_.emplace(entry.used, id);
      entry.queued = entry.used;
      next = queue_.erase(next);
      continue;
    }
    ++next;
    const bool pinned =
        std::visit([](const auto& item) { return item.use_count() > 1; }, entry.item);
    if (!pinned) Remove(id, removed);
  }
}

void Cache::Remove(int64_t id, std::vector<Item>& removed) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  removed.push_back(std::move(found->second.item));
  bytes_ -= found->second.bytes;
  queue_.erase(found->second.queued);
  entries_.erase(found);
}

}  // namespace fedlane::worker
