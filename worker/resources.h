#ifndef FEDLANE_WORKER_RESOURCES_H_
#define FEDLANE_WORKER_RESOURCES_H_

#include <cstdint>

#include "cpu_dispatch/dispatch.h"
#include "executor/thread_pool.h"
#include "worker/cache.h"
#include "worker/heap.h"

namespace fedlane::worker {

// What all of a worker's rounds share.
struct Resources {
  const cpu::Cpu& cpu;
  const cpu::Tier& tier;
  ThreadPool& pool;
  int64_t memory_limit;
  // Only Python's own child knows that its callers are this user, on this machine.
  bool shares_memory = false;
  // The other half is for a round's working memory.
  Cache cache{memory_limit / 2};
  Heap heap;
};

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_RESOURCES_H_
