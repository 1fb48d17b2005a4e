#ifndef FEDLANE_WORKER_EXCHANGE_H_
#define FEDLANE_WORKER_EXCHANGE_H_

#include <atomic>

#include "worker/resources.h"
#include "worker/stream.h"

namespace fedlane::worker {

// Serves the round that `start` begins, up to its Result or Failure. `start` is the message that
// `stream` last received. Returns whether the stream can take another round.
bool ServeRound(const v1::Start& start, Stream& stream, Resources& resources,
                const std::atomic<bool>& cancelled);

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_EXCHANGE_H_
