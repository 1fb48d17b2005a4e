#ifndef FEDLANE_WORKER_CANCELLATION_H_
#define FEDLANE_WORKER_CANCELLATION_H_

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace fedlane::worker {

// gRPC's synchronous API tells of a cancelled call only when asked, and a thread busy with a round
// cannot ask. One thread asks for all of them, and sleeps while there are none.
class CancellationWatcher {
 public:
  // While it lives, its flag is set soon after `is_cancelled` first returns true.
  class Watch {
   public:
    Watch(CancellationWatcher& watcher, std::function<bool()> is_cancelled);
    ~Watch();

    const std::atomic<bool>& flag() const { return flag_; }

   private:
    friend class CancellationWatcher;
    CancellationWatcher& watcher_;
    std::function<bool()> is_cancelled_;
    std::atomic<bool> flag_ = false;
  };

  CancellationWatcher();
  ~CancellationWatcher();

 private:
  void Poll();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Watch*> watches_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_CANCELLATION_H_
