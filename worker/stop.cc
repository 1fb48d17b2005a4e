#include "worker/stop.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "absl/status/status.h"

namespace fedlane::worker {

absl::StatusOr<int> CatchStopSignals() {
  // Whoever read the log may be gone, and the worker must still clean up.
  std::signal(SIGPIPE, SIG_IGN);
  // A limit on the size of files applies to shared memory too, which the worker can do without.
  std::signal(SIGXFSZ, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  const int descriptor = signalfd(-1, &signals, SFD_CLOEXEC);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot watch for signals");
  return descriptor;
}

void ResumeWhenInputEnds() {
  fcntl(STDIN_FILENO, F_SETOWN, getpid());
  fcntl(STDIN_FILENO, F_SETSIG, SIGCONT);
  fcntl(STDIN_FILENO, F_SETFL, fcntl(STDIN_FILENO, F_GETFL) | O_ASYNC);
}

std::string WaitForStop(int signals, bool watch_input, const std::function<void()>& every_second) {
  pollfd events[] = {{.fd = signals, .events = POLLIN}, {.fd = STDIN_FILENO, .events = POLLIN}};
  while (true) {
    const int ready = poll(events, watch_input ? 2 : 1, /*timeout=*/1000);
    if (ready == 0) every_second();
    if (ready <= 0) continue;
    signalfd_siginfo caught;
    if (events[0].revents != 0 && read(signals, &caught, sizeof(caught)) > 0) {
      return caught.ssi_signo == SIGTERM ? "SIGTERM" : "SIGINT";
    }
    char ignored = 0;
    if (events[1].revents != 0 && read(STDIN_FILENO, &ignored, 1) <= 0) {
      return "the end of its standard input";
    }
  }
}

void ExitAfter(const std::function<void()>& wind_down) {
  std::signal(SIGALRM, [](int /*signal*/) { std::_Exit(EXIT_SUCCESS); });
  alarm(1);
  wind_down();
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace fedlane::worker
