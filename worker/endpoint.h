#ifndef FEDLANE_WORKER_ENDPOINT_H_
#define FEDLANE_WORKER_ENDPOINT_H_

#include <string>

#include "absl/status/statusor.h"

namespace fedlane::worker {

// One TCP address to listen on. gRPC would take a name too, but is content if only some of the
// name's addresses are free.
struct Endpoint {
  // Numeric, and in brackets for IPv6.
  std::string host;
  int port = 0;
  bool is_loopback = false;

  std::string Text() const;
};

// Prefers IPv4 where `host` has both. Fails, with the system's reason, if it cannot be bound.
absl::StatusOr<Endpoint> FindFreeEndpoint(std::string host, int port);

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_ENDPOINT_H_
