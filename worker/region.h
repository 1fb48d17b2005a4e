#ifndef FEDLANE_WORKER_REGION_H_
#define FEDLANE_WORKER_REGION_H_

#include <cstddef>
#include <memory>
#include <string>

#include "proto/fedlane.pb.h"

namespace fedlane::worker {

// Memory that one stream shares with a caller on this machine. It is sealed, so nobody can shrink
// it under either side's mapping.
class Region {
 public:
  // Large enough that a turn costs little beside its copying. Only touched pages take memory.
  static constexpr size_t kBytes = 8 << 20;

  // Null if the system refuses.
  static std::unique_ptr<Region> Create();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  char* data() const { return data_; }
  // How the caller finds it.
  v1::Region Describe() const;

 private:
  Region() = default;

  std::string name_;
  int descriptor_ = -1;
  char* data_ = nullptr;
};

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_REGION_H_
