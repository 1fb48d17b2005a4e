#include "worker/cancellation.h"

#include <chrono>
#include <utility>

namespace fedlane::worker {
namespace {

constexpr std::chrono::milliseconds kPollInterval(50);

}  // namespace

CancellationWatcher::Watch::Watch(CancellationWatcher& watcher, std::function<bool()> is_cancelled)
    : watcher_(watcher), is_cancelled_(std::move(is_cancelled)) {
  const std::lock_guard lock(watcher_.mutex_);
  watcher_.watches_.push_back(this);
  watcher_.wake_.notify_one();
}

CancellationWatcher::Watch::~Watch() {
  const std::lock_guard lock(watcher_.mutex_);
  std::erase(watcher_.watches_, this);
}

CancellationWatcher::CancellationWatcher() : thread_([this] { Poll(); }) {}

CancellationWatcher::~CancellationWatcher() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void CancellationWatcher::Poll() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (watches_.empty()) wake_.wait(lock);
    // Not a wait on `wake_`, or each of a run of short rounds would wake this thread.
    lock.unlock();
    std::this_thread::sleep_for(kPollInterval);
    lock.lock();
    for (Watch* watch : watches_) {
      if (watch->is_cancelled_()) watch->flag_ = true;
    }
  }
}

}  // namespace fedlane::worker
