#ifndef FEDLANE_WORKER_FLAGS_H_
#define FEDLANE_WORKER_FLAGS_H_

#include <cstdint>
#include <string>
#include <variant>

namespace fedlane::worker {

// python/fedlane/_src/runtime/process.py knows kExitUnsupportedCpu too.
enum ExitCode { kExitOk = 0, kExitFailure = 1, kExitUsage = 2, kExitUnsupportedCpu = 69 };

struct Flags {
  std::string host = "127.0.0.1";
  int port = 10000;
  int threads = 0;
  // Empty for the best tier that the CPU has.
  std::string isa;
  int64_t memory_limit = 0;
  bool probe = false;
  // Set only for Python's own child: it listens on this Unix socket, and when its standard input
  // ends it removes the socket's directory and exits.
  std::string child_socket;
};

// Reads the command line, then the environment, then the host's limits. Returns an exit code if it
// printed the help, the version or an error.
std::variant<Flags, ExitCode> ParseFlags(int argc, const char* const* argv);

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_FLAGS_H_
