#ifndef FEDLANE_EXECUTOR_PROFILE_H_
#define FEDLANE_EXECUTOR_PROFILE_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace fedlane {

// Where one thread's time went, by name.
class Profile {
 public:
  struct Entry {
    int64_t calls = 0;
    double seconds = 0;
  };

  // Calls `work`. If `profile` is not null, books the time, less that booked during it, to `name`.
  template <typename Work>
  static auto Time(Profile* profile, std::string_view name, Work work) {
    if (profile == nullptr) return work();
    const double booked_before = profile->booked_;
    const auto start = std::chrono::steady_clock::now();
    auto result = work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    profile->Add(name, {1, elapsed.count() - (profile->booked_ - booked_before)});
    return result;
  }

  void Add(std::string_view name, Entry entry) {
    auto found = entries_.find(name);
    if (found == entries_.end()) found = entries_.emplace(name, Entry{}).first;
    found->second.calls += entry.calls;
    found->second.seconds += entry.seconds;
    booked_ += entry.seconds;
  }

  const std::map<std::string, Entry, std::less<>>& entries() const { return entries_; }

 private:
  std::map<std::string, Entry, std::less<>> entries_;
  double booked_ = 0;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_PROFILE_H_
