#include "worker/byte_size.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace fedlane::worker {
namespace {

constexpr std::string_view kUnits = "KMGT";
// Far beyond any machine, and small enough that sums of a few sizes cannot overflow.
constexpr double kLargest = 0x1p60;

}  // namespace

std::optional<int64_t> ParseByteSize(std::string_view text) {
  const std::string upper = absl::AsciiStrToUpper(std::string(text));
  absl::string_view number = upper;
  if (!absl::ConsumeSuffix(&number, "IB")) absl::ConsumeSuffix(&number, "B");
  double scale = 1;
  if (const size_t unit = number.empty() ? kUnits.npos : kUnits.find(number.back());
      unit != kUnits.npos) {
    scale = std::ldexp(1.0, 10 * static_cast<int>(unit + 1));
    number.remove_suffix(1);
  }
  double value = 0;
  if (!absl::SimpleAtod(number, &value)) return std::nullopt;
  value *= scale;
  if (std::isnan(value) || value < 1 || value > kLargest) return std::nullopt;
  return static_cast<int64_t>(value);
}

std::string ByteSizeText(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " bytes");
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrCat(std::round(value * 10) / 10, " ", std::string(1, kUnits[unit]), "iB");
}

}  // namespace fedlane::worker
