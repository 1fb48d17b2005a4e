#ifndef FEDLANE_WORKER_RESOURCES_H_
#define FEDLANE_WORKER_RESOURCES_H_

#include <cstdint>

#include "cpu_dispatch/dispatch.h"
#include "executor/thread_pool.h"
#include "worker/cache.h"

namespace fedlane::worker {

// What all of a worker's rounds share.
struct Resources {
  const cpu::Cpu& cpu;
  const cpu::Tier& tier;
  ThreadPool& pool;
  int64_t memory_limit;
  // The other half is for a round's working memory.
  Cache cache{memory_limit / 2};
};

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_RESOURCES_H_
