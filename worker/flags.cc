#include "worker/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <optional>

#include "absl/strings/numbers.h"
#include "cpu_dispatch/dispatch.h"
#include "executor/status_macros.h"
#include "worker/byte_size.h"
#include "worker/host_limits.h"
#include "worker/probe.h"

namespace fedlane::worker {
namespace {

constexpr int kMaxThreads = 1024;

// A value as the user wrote it, and where, so that an error can say which one to change.
struct Setting {
  std::string source;
  std::string text;
};

std::optional<Setting> FindSetting(const CLI::Option& flag, const char* variable = nullptr) {
  if (flag.count() > 0) return Setting{flag.get_name(), flag.results().back()};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread exists yet.
  const char* text = variable == nullptr ? nullptr : std::getenv(variable);
  if (text == nullptr || *text == '\0') return std::nullopt;
  return Setting{variable, text};
}

std::string TierList() {
  std::string list;
  for (const std::string_view name : cpu::kTierNames) {
    list.append(list.empty() ? "" : ", ").append(name);
  }
  return list;
}

absl::StatusOr<int> ReadThreads(const std::optional<Setting>& setting) {
  if (!setting) return std::min(UsableCpus(), kMaxThreads);
  int threads = 0;
  FL_REQUIRE(absl::SimpleAtoi(setting->text, &threads) && threads >= 1 && threads <= kMaxThreads,
             setting->source, " must be a whole number from 1 to ", kMaxThreads, ", not '",
             setting->text, "'");
  return threads;
}

absl::StatusOr<std::string> ReadIsa(const std::optional<Setting>& setting) {
  if (!setting) return std::string();
  FL_REQUIRE(std::ranges::count(cpu::kTierNames, setting->text) > 0, setting->source,
             " must be one of ", TierList(), ", not '", setting->text, "'");
  return setting->text;
}

absl::StatusOr<int64_t> ReadMemoryLimit(const std::optional<Setting>& setting) {
  if (!setting) return UsableMemoryBytes() / 4 * 3;
  const std::optional<int64_t> bytes = ParseByteSize(setting->text);
  FL_REQUIRE(bytes.has_value(), setting->source, " must be a size such as 512M or 4G, not '",
             setting->text, "'");
  return *bytes;
}

absl::Status ReadSettings(const CLI::App& app, Flags& flags) {
  FL_REQUIRE(flags.child_socket.empty() || app.count("--port") + app.count("--host") == 0,
             "--port and --host are for a standalone worker; take them out of FEDLANE_WORKER");
  FL_ASSIGN_OR_RETURN(flags.threads,
                      ReadThreads(FindSetting(*app.get_option("--threads"), "FEDLANE_THREADS")));
  FL_ASSIGN_OR_RETURN(flags.isa, ReadIsa(FindSetting(*app.get_option("--isa"), "FEDLANE_ISA")));
  FL_ASSIGN_OR_RETURN(flags.memory_limit,
                      ReadMemoryLimit(FindSetting(*app.get_option("--memory-limit"))));
  return absl::OkStatus();
}

}  // namespace

std::variant<Flags, ExitCode> ParseFlags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app("Runs Fedlane's rounds. Prints its address once it is ready.", "fedlane-worker");
  // Python appends its flags to FEDLANE_WORKER, which may have the same ones.
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.set_version_flag("--version", absl::StrCat("fedlane-worker ", Version()));
  app.add_option("--port", flags.port, "The TCP port; 0 takes a free one [10000]")
      ->check(CLI::Range(0, 65535).description(""));
  app.add_option("--host", flags.host, "Where to listen, with no authentication [127.0.0.1]");
  app.add_option("--threads", "Threads for arithmetic [FEDLANE_THREADS, or every usable CPU]")
      ->type_name("INT");
  app.add_option("--isa")
      ->description(absl::StrCat("One of ", TierList(), " [FEDLANE_ISA, or the CPU's best]"))
      ->type_name("TIER");
  app.add_option("--memory-limit", "Such as 512M or 4G [three quarters of the usable memory]")
      ->type_name("SIZE");
  app.add_flag("--probe", flags.probe, "Print the CPU, tiers, versions and ops as JSON, and exit");
  app.add_option("--child-socket", flags.child_socket)->group("");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kExitOk : kExitUsage;
  }
  if (const absl::Status status = ReadSettings(app, flags); !status.ok()) {
    std::cerr << "fedlane-worker: " << status.message() << "\n";
    return kExitUsage;
  }
  return flags;
}

}  // namespace fedlane::worker
