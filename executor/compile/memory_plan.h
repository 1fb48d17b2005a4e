#ifndef FEDLANE_EXECUTOR_COMPILE_MEMORY_PLAN_H_
#define FEDLANE_EXECUTOR_COMPILE_MEMORY_PLAN_H_

#include <cstdint>
#include <string>
#include <vector>

#include "executor/graph/op.h"

namespace fedlane {

struct Location {
  enum Kind { kUnplaced, kArena, kInput, kOutput, kConstant };
  Kind kind = kUnplaced;
  // Bytes into the arena; otherwise which input, output or constant.
  int64_t at = 0;

  bool operator==(const Location&) const = default;
};

// Kernels in order, on numbered arrays. Views are already resolved to the arrays that they show.
struct Schedule {
  struct Array {
    int64_t bytes = 0;
    // Inputs and constants are placed from the start.
    Location location;
  };
  struct Step {
    Kernel kernel;
    std::vector<int> inputs;
    std::vector<int> outputs;
    int64_t scratch_at = 0;
    // For profiles.
    std::string name = "copy";
  };

  std::vector<Array> arrays;
  std::vector<Step> steps;
  // Array i is input i.
  int input_count = 0;
  std::vector<int> outputs;
  // The first `carried` outputs are the same memory as the first inputs.
  int carried = 0;
};

// Places every array and scratch area, and adds the copies that cannot be avoided. A result is
// written straight to its output, over the carried input if nothing needs that any more. The rest
// share one arena by their lifetimes. Returns the arena's size.
int64_t PlanMemory(Schedule& schedule);

}  // namespace fedlane

#endif  // FEDLANE_EXECUTOR_COMPILE_MEMORY_PLAN_H_
