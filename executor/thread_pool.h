#ifndef FEDLANE_EXECUTOR_THREAD_POOL_H_
#define FEDLANE_EXECUTOR_THREAD_POOL_H_

#include <functional>
#include <memory>

namespace fedlane {

// The threads that do arithmetic. Thread-safe.
class ThreadPool {
 public:
  // The thread that calls Run counts as one of the `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls task(0) to task(count - 1) in the pool, each in the kernels' floating-point mode, and
  // blocks until all have returned. They need not run at the same time.
  void Run(int count, const std::function<void(int)>& task);

 private:
  struct Arena;
  int threads_;
  std::unique_ptr<Arena> arena_;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_THREAD_POOL_H_
