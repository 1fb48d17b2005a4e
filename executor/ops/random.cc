// Random numbers from a key, which is the two halves of a uint64 as int32[2].
#include "executor/random.h"

#include <cstring>

#include "executor/ops/families.h"
#include "executor/ops/rules.h"

namespace fedlane {
namespace {

absl::Status CheckKey(const TensorType& type) {
  FL_REQUIRE((type == TensorType{DType::kInt32, {2}}), "a key is int32[2], not ", type.Text());
  return absl::OkStatus();
}

uint64_t ReadKey(const Operands& operands) {
  uint64_t key = 0;
  std::memcpy(&key, operands.inputs[0], sizeof(key));
  return key;
}

}  // namespace

std::vector<Op> RandomOps() {
  return {
      // The ordinal comes from the trace, so that no pass can change which numbers an op draws.
      {.name = "random_uniform",
       .attributes = {{"shape", AttributeKind::kInts}, {"ordinal", AttributeKind::kInteger}},
       .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
         FL_RETURN_IF_ERROR(CheckKey(call.inputs[0]));
         return Types{{DType::kFloat32, call.ints("shape")}};
       },
       .lower =
           [](const OpCall& call, const cpu::Kernels& kernels) {
             return SimpleKernel([&kernels, ordinal = call.integer("ordinal"),
                                  count = call.outputs[0].elements()](const Operands& operands) {
               kernels.random_uniform(FoldKey(ReadKey(operands), ordinal), count,
                                      operands.out<float>(0));
             });
           }},
      {.name = "fold_key",
       .inputs = 2,
       .infer = [](const OpCall& call) -> absl::StatusOr<Types> {
         FL_RETURN_IF_ERROR(CheckKey(call.inputs[0]));
         FL_REQUIRE((call.inputs[1] == TensorType{DType::kInt32, {}}), "cannot fold in ",
                    call.inputs[1].Text());
         return Types{call.inputs[0]};
       },
       .lower =
           [](const OpCall&, const cpu::Kernels&) {
             return SimpleKernel([](const Operands& operands) {
               const uint64_t key = FoldKey(ReadKey(operands), *operands.in<int32_t>(1));
               std::memcpy(operands.outputs[0], &key, sizeof(key));
             });
           }},
  };
}

}  // namespace fedlane
