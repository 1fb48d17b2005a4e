#include "executor/ops/split.h"

#include <algorithm>
#include <mutex>

#include "executor/buffer.h"
#include "executor/status_macros.h"
#include "executor/thread_pool.h"

namespace fedlane {
namespace {

// Kept for the thread's life, at the largest size that it has needed.
absl::StatusOr<std::byte*> ThreadScratch(int64_t bytes) {
  thread_local Buffer scratch;
  if (scratch.size() < bytes) {
    FL_ASSIGN_OR_RETURN(scratch, Buffer::Allocate(bytes));
  }
  return scratch.data();
}

}  // namespace

absl::Status SplitOverIdleThreads(const RunContext& context, const Work& work, std::byte* scratch,
                                  Part part) {
  const int idle = context.idle_threads == nullptr ? 0 : context.idle_threads->load();
  const int64_t parts = std::min<int64_t>({idle + 1, work.items, work.cost / kLeastSharedCost});
  if (parts <= 1) return part(0, work.items, scratch);

  const auto run = [&](int index) -> absl::Status {
    FL_ASSIGN_OR_RETURN(std::byte* const own, index == 0 ? absl::StatusOr<std::byte*>(scratch)
                                                         : ThreadScratch(work.scratch_bytes));
    return part(work.items * index / parts, work.items * (index + 1) / parts, own);
  };
  std::mutex mutex;
  absl::Status failure;
  context.pool->Run(static_cast<int>(parts), [&](int index) {
    if (const absl::Status status = run(index); !status.ok()) {
      const std::lock_guard lock(mutex);
      failure.Update(status);
    }
  });
  return failure;
}

}  // namespace fedlane
