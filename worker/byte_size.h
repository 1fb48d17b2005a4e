#ifndef FEDLANE_WORKER_BYTE_SIZE_H_
#define FEDLANE_WORKER_BYTE_SIZE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace fedlane::worker {

// Reads a positive size such as "4096", "512M", "1.5G" or "4GiB". Units are powers of 1024.
std::optional<int64_t> ParseByteSize(std::string_view text);

// As "1.5 GiB".
std::string ByteSizeText(int64_t bytes);

}  // namespace fedlane::worker

#endif  // FEDLANE_WORKER_BYTE_SIZE_H_
