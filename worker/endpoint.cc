#include "worker/endpoint.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "executor/status_macros.h"

namespace fedlane::worker {
namespace {

// gRPC only logs why it could not bind. Returns an errno, or 0.
int TryToBind(const addrinfo& address) {
  const int descriptor = socket(address.ai_family, SOCK_STREAM, 0);
  if (descriptor < 0) return errno;
  const int on = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  const int error = bind(descriptor, address.ai_addr, address.ai_addrlen) == 0 ? 0 : errno;
  close(descriptor);
  return error;
}

}  // namespace

std::string Endpoint::Text() const { return absl::StrCat(host, ":", port); }

absl::StatusOr<Endpoint> FindFreeEndpoint(std::string host, int port) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int unresolved = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  FL_REQUIRE(unresolved == 0, "cannot resolve --host '", host, "': ", gai_strerror(unresolved));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);

  const addrinfo* address = first;
  while (address != nullptr && address->ai_family != AF_INET) address = address->ai_next;
  if (address == nullptr) address = first;

  char numeric[NI_MAXHOST] = "";
  getnameinfo(address->ai_addr, address->ai_addrlen, numeric, sizeof(numeric), nullptr, 0,
              NI_NUMERICHOST);
  Endpoint endpoint{address->ai_family == AF_INET ? numeric : absl::StrCat("[", numeric, "]"),
                    port};
  endpoint.is_loopback = endpoint.host.starts_with("127.") || endpoint.host == "[::1]";
  const int error = TryToBind(*address);
  FL_REQUIRE(error == 0, "cannot listen on ", endpoint.Text(), ": ",
             std::generic_category().message(error),
             error == EADDRINUSE ? ". Choose another --port, or 0 for any free one" : "");
  return endpoint;
}

}  // namespace fedlane::worker
