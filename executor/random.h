// Counter-based randomness: a number depends on its key and position, never on what ran before.
#ifndef FEDLANE_EXECUTOR_RANDOM_H_
#define FEDLANE_EXECUTOR_RANDOM_H_

#include <cstdint>

namespace fedlane {

// The output function of SplitMix64 (Steele, Lea and Flood, 2014), a bijection.
constexpr uint64_t Mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// A key for the `index`th thing under `key`. It also serves as 64 random bits.
constexpr uint64_t FoldKey(uint64_t key, uint64_t index) { return Mix(Mix(key) ^ index); }

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_RANDOM_H_
