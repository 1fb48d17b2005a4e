#ifndef FEDLANE_EXECUTOR_DATA_WORD_READER_H_
#define FEDLANE_EXECUTOR_DATA_WORD_READER_H_

#include <cstdint>

#include "absl/types/span.h"

namespace fedlane {

// Takes words off the front of a span that came from the wire. A read past the end gives zero or
// nothing and sets `overran`, so that a caller checks once after several reads.
class WordReader {
 public:
  explicit WordReader(absl::Span<const int64_t> words) : words_(words) {}

  // `count` groups of `group` words each.
  absl::Span<const int64_t> Take(int64_t count, int64_t group = 1) {
    if (count < 0 || count > static_cast<int64_t>(words_.size()) / group) {
      overran_ = true;
      return {};
    }
    const absl::Span<const int64_t> taken = words_.first(count * group);
    words_.remove_prefix(taken.size());
    return taken;
  }

  int64_t Next() {
    const absl::Span<const int64_t> word = Take(1);
    return word.empty() ? 0 : word[0];
  }

  bool done() const { return words_.empty(); }
  bool overran() const { return overran_; }

 private:
  absl::Span<const int64_t> words_;
  bool overran_ = false;
};

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_DATA_WORD_READER_H_
