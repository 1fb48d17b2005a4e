// The kernel table of each tier. Only those of this architecture are linked.
#ifndef FEDLANE_CPU_DISPATCH_TABLES_H_
#define FEDLANE_CPU_DISPATCH_TABLES_H_

#include "cpu_dispatch/kernels.h"

namespace fedlane::cpu {

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

}  // namespace fedlane::cpu

#endif  // FEDLANE_CPU_DISPATCH_TABLES_H_
