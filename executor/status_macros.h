#ifndef FEDLANE_EXECUTOR_STATUS_MACROS_H_
#define FEDLANE_EXECUTOR_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define FL_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status fl_status = (expression); !fl_status.ok()) { \
      return fl_status;                                           \
    }                                                             \
  } while (false)

#define FL_JOIN_EXPANDED(a, b) a##b
#define FL_JOIN(a, b) FL_JOIN_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define FL_ASSIGN_OR_RETURN(target, expression)                                         \
  auto FL_JOIN(fl_result, __LINE__) = (expression);                                     \
  if (!FL_JOIN(fl_result, __LINE__).ok()) return FL_JOIN(fl_result, __LINE__).status(); \
  target = *std::move(FL_JOIN(fl_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

// Returns InvalidArgument, with the other arguments joined as its message, unless `condition`.
#define FL_REQUIRE(condition, ...)                                  \
  do {                                                              \
    if (const bool fl_holds = (condition); !fl_holds) {             \
      return absl::InvalidArgumentError(absl::StrCat(__VA_ARGS__)); \
    }                                                               \
  } while (false)

#endif  // FEDLANE_EXECUTOR_STATUS_MACROS_H_
