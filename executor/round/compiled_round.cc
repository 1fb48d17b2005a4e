#include "executor/round/compiled_round.h"

#include <utility>

#include "executor/compile/executable.h"
#include "executor/status_macros.h"

namespace fedlane {

absl::StatusOr<std::shared_ptr<const CompiledRound>> CompileRound(Round round,
                                                                  const cpu::Kernels& kernels) {
  auto compiled = std::make_shared<CompiledRound>();
  const auto compile = [&](Round::Stage& stage, std::shared_ptr<const Executable>& executable) {
    FL_ASSIGN_OR_RETURN(executable, Executable::Compile(std::exchange(stage.graph, {}), kernels));
    compiled->bytes += executable->bytes();
    return absl::OkStatus();
  };
  FL_RETURN_IF_ERROR(compile(round.prepare, compiled->prepare));
  for (Round::Stage& stage : round.work) {
    FL_RETURN_IF_ERROR(compile(stage, compiled->work.emplace_back()));
  }
  FL_RETURN_IF_ERROR(compile(round.update, compiled->update));
  compiled->round = std::move(round);
  compiled->kernels = &kernels;
  return compiled;
}

absl::StatusOr<std::shared_ptr<const CompiledStep>> CompileStep(
    const std::shared_ptr<const CompiledRound>& round, const Graph& step) {
  auto compiled = std::make_shared<CompiledStep>();
  compiled->round = round;
  FL_REQUIRE(!round->round.loops.empty(), "this program takes no steps");
  for (const Round::BatchLoop& loop : round->round.loops) {
    FL_ASSIGN_OR_RETURN(const Graph body, loop.build_body(step));
    const size_t before_batch = loop.carry.size() + loop.reads.size() + 1;
    compiled->batch = body.TypesOf(absl::MakeConstSpan(body.inputs).subspan(before_batch));
    FL_ASSIGN_OR_RETURN(compiled->bodies.emplace_back(),
                        Executable::Compile(body, *round->kernels,
                                            {.carried = static_cast<int>(loop.carry.size())}));
    compiled->bytes += compiled->bodies.back()->bytes();
  }
  return compiled;
}

}  // namespace fedlane
