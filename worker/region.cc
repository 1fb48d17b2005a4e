#include "worker/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <cstdint>

#include "absl/strings/str_cat.h"

namespace fedlane::worker {

std::unique_ptr<Region> Region::Create() {
  uint64_t nonce = 0;
  if (getrandom(&nonce, sizeof(nonce), GRND_NONBLOCK) < 0) return nullptr;
  std::unique_ptr<Region> region(new Region);
  region->name_ = absl::StrCat("fedlane-", absl::Hex(nonce));
  const int descriptor = memfd_create(region->name_.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  region->descriptor_ = descriptor;
  if (descriptor < 0 || ftruncate(descriptor, kBytes) != 0 ||
      fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return nullptr;
  }
  void* data = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return nullptr;
  region->data_ = static_cast<char*>(data);
  return region;
}

Region::~Region() {
  if (data_ != nullptr) munmap(data_, kBytes);
  if (descriptor_ >= 0) close(descriptor_);
}

v1::Region Region::Describe() const {
  v1::Region message;
  message.set_pid(getpid());
  message.set_file_descriptor(descriptor_);
  message.set_name(name_);
  message.set_size(kBytes);
  return message;
}

}  // namespace fedlane::worker
