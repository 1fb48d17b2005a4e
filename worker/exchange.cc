#include "worker/exchange.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "executor/round/runner.h"
#include "executor/status_macros.h"
#include "worker/byte_size.h"
#include "worker/decode.h"
#include "worker/limits.h"
#include "worker/subtrees.h"
#include "worker/waves.h"

namespace fedlane::worker {
namespace {

constexpr int64_t kWordBytes = sizeof(int64_t);
// A key and three counts.
constexpr int64_t kLeastClientWords = 4;

// For a wait that others may be waiting on unseen: two split rounds may each hold the worker that
// the other needs.
constexpr RoundMemory::Seconds kShortPatience(30);

template <typename T>
using Compiled = absl::StatusOr<std::shared_ptr<T>>;

int64_t CompileWorkFor(const v1::Request& request) {
  const auto bytes = static_cast<int64_t>(request.ByteSizeLong());
  return std::min(kBaseCompileWork + kCompileWorkPerByte * bytes, kMaxCompileWork);
}

absl::Status CheckId(int64_t id) {
  FL_REQUIRE(id > 0, "an id must be positive, not ", id);
  return absl::OkStatus();
}

// One round's conversation. Whatever it holds of the cache is pinned until it ends.
class Exchange {
 public:
  Exchange(Stream& stream, Resources& resources, RoundMemory& memory, int64_t caller,
           std::optional<int64_t>& failed_client)
      : stream_(stream),
        resources_(resources),
        cache_(resources.cache),
        memory_(memory),
        caller_(caller),
        failed_client_(failed_client) {}

  // Returns nothing if another worker finishes the round.
  absl::StatusOr<std::optional<RoundResult>> Run(const v1::Start& start) {
    FL_RETURN_IF_ERROR(CheckCount("a round", "steps", start.steps_size(), kMaxSteps));
    // The next read overwrites `start`.
    const int64_t program_id = start.program();
    const std::vector<int64_t> step_ids(start.steps().begin(), start.steps().end());
    settings_.seed = start.seed();
    settings_.profile = start.profile();
    settings_.round_number = start.round();
    settings_.client_tallies = start.client_tallies();
    settings_.client_details = start.client_details();
    settings_.is_split = start.split_clients() != 0;

    if (settings_.is_split) {
      const RoundMemory::Seconds patience = std::min(memory_.patience(), kShortPatience);
      const RoundMemory::Seconds first(start.first_wait_seconds());
      memory_.set_patience(first.count() > 0 ? std::min(first, patience) : patience);
      FL_RETURN_IF_ERROR(ReadSplitSize(start));
      FL_RETURN_IF_ERROR(FetchProgram(program_id, step_ids));
      FL_RETURN_IF_ERROR(FetchSharedInputs());
      FL_RETURN_IF_ERROR(StartRun());
      return ServeShare(patience);
    }
    FL_ASSIGN_OR_RETURN(settings_.inputs,
                        ReceiveCohortAndInputs(start.cohort_words(), start.inputs()));
    settings_.clients = std::ssize(clients_);
    FL_RETURN_IF_ERROR(FetchProgram(program_id, step_ids));
    FL_RETURN_IF_ERROR(StartRun());
    FL_RETURN_IF_ERROR(WorkInWaves());
    return run_->Finish();
  }

 private:
  absl::Status ReadSplitSize(const v1::Start& start) {
    settings_.clients = start.split_clients();
    FL_REQUIRE(settings_.clients > 0 && settings_.clients <= kMaxElements / kLeastClientWords,
               "a cohort cannot have ", settings_.clients, " clients");
    FL_REQUIRE(start.cohort_words() == 0 && start.inputs().empty(),
               "the Start of a split round has neither a cohort nor inputs");
    // The same bound as if they all came here.
    return CheckFits("the cohort's clients", settings_.clients * kLeastClientWords * kWordBytes);
  }

  absl::Status FetchSharedInputs() {
    v1::Reply reply;
    v1::Ready& ready = *reply.mutable_ready();
    for (const Round::NamedSlot& input : settings_.round->round.client_inputs) {
      ready.add_client_inputs(input.name);
    }
    FL_RETURN_IF_ERROR(stream_.Send(reply));
    FL_ASSIGN_OR_RETURN(const v1::Request* request, stream_.Receive(v1::Request::kInputs));
    FL_ASSIGN_OR_RETURN(settings_.inputs, ReceiveCohortAndInputs(0, request->inputs().inputs()));
    return absl::OkStatus();
  }

  // `patience` applies from the second request on, when giving up would lose work.
  absl::StatusOr<std::optional<RoundResult>> ServeShare(RoundMemory::Seconds patience) {
    while (true) {
      FL_ASSIGN_OR_RETURN(const v1::Request* request, stream_.ReceiveAny());
      if (request->has_work()) {
        FL_RETURN_IF_ERROR(WorkOnRange(request->work()));
      } else if (request->has_hand_over()) {
        FL_RETURN_IF_ERROR(SendSubtrees(*run_, request->hand_over().max_bytes(), stream_));
      } else if (request->has_subtrees()) {
        FL_RETURN_IF_ERROR(ReceiveSubtrees(request->subtrees(), *run_, stream_));
      } else {
        FL_REQUIRE(request->has_finish() || request->has_leave(),
                   "a split round goes on with work, hand_over, subtrees, finish or leave");
        FL_RETURN_IF_ERROR(stream_.CheckNoBytesLeft());
        if (request->has_leave()) return std::nullopt;
        return run_->Finish();
      }
      memory_.set_patience(patience);
    }
  }

  absl::Status WorkOnRange(const v1::Work& work) {
    const int64_t first_rank = work.first_rank();
    FL_ASSIGN_OR_RETURN(const std::vector<NamedTensor> inputs,
                        ReceiveCohortAndInputs(work.cohort_words(), work.inputs()));
    FL_REQUIRE(std::ranges::is_sorted(clients_, {}, &ClientPlan::position),
               "a range's clients must come in rank order");
    FL_RETURN_IF_ERROR(CheckRowsFit());
    FL_RETURN_IF_ERROR(run_->BeginRange({first_rank, std::ssize(clients_)}, inputs));
    FL_RETURN_IF_ERROR(WorkInWaves());
    FL_ASSIGN_OR_RETURN(const RoundResult result, run_->EndRange());
    return stream_.SendResult(result);
  }

  absl::Status WorkInWaves() {
    const int64_t wave_budget = memory_.wave_bytes();
    for (absl::Span<const ClientPlan> rest = clients_; !rest.empty();) {
      const Wave wave = NextWave(rest, wave_budget);
      FL_ASSIGN_OR_RETURN(const RowTables tables, FetchRows(wave));
      if (absl::Status status = run_->Work(wave.clients, tables); !status.ok()) {
        failed_client_ = run_->failed_client();
        return status;
      }
      rest.remove_prefix(wave.clients.size());
    }
    return absl::OkStatus();
  }

  absl::Status CheckFits(const char* what, int64_t bytes) const {
    if (bytes <= resources_.memory_limit) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(what, " take ", ByteSizeText(bytes),
                                                     ", more than the memory limit of ",
                                                     ByteSizeText(resources_.memory_limit)));
  }

  // Sets `clients_`, and returns the inputs.
  absl::StatusOr<std::vector<NamedTensor>> ReceiveCohortAndInputs(
      int64_t words, const google::protobuf::RepeatedPtrField<v1::NamedTensor>& announced) {
    FL_REQUIRE(words >= 0 && words <= kMaxElements, "a cohort cannot have ", words, " words");
    int64_t bytes = words * kWordBytes;
    Types types;
    for (const v1::NamedTensor& input : announced) {
      FL_ASSIGN_OR_RETURN(types.emplace_back(), DecodeType(input.type()));
      bytes += types.back().bytes();
    }
    FL_RETURN_IF_ERROR(CheckFits("the round's inputs", bytes));
    FL_RETURN_IF_ERROR(memory_.HoldCohortAndInputs(words * kWordBytes, bytes - words * kWordBytes));

    FL_ASSIGN_OR_RETURN(cohort_, Buffer::Allocate(words * kWordBytes));
    std::vector<NamedTensor> inputs;
    for (int i = 0; i < announced.size(); ++i) {
      FL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(std::move(types[i])));
      inputs.push_back({announced[i].name(), std::move(tensor)});
    }
    FL_RETURN_IF_ERROR(stream_.ReceiveBytes(absl::MakeSpan(cohort_.data(), cohort_.size())));
    for (const NamedTensor& input : inputs) {
      FL_RETURN_IF_ERROR(stream_.ReceiveBytes(WireBytes(input.tensor)));
      FinishFilling(input.tensor);
    }
    FL_RETURN_IF_ERROR(stream_.CheckNoBytesLeft());

    const auto* first = reinterpret_cast<const int64_t*>(cohort_.data());
    FL_ASSIGN_OR_RETURN(clients_, ParseCohort(absl::MakeConstSpan(first, words)));
    return inputs;
  }

  absl::Status FetchProgram(int64_t program_id, absl::Span<const int64_t> step_ids) {
    FL_RETURN_IF_ERROR(CheckId(program_id));
    settings_.round = cache_.Find<CompiledRound>({caller_, program_id});
    v1::Need need;
    need.set_program(settings_.round == nullptr);
    for (const int64_t id : step_ids) {
      FL_RETURN_IF_ERROR(CheckId(id));
      std::shared_ptr<const CompiledStep> step = cache_.Find<CompiledStep>({caller_, id});
      // A step that outlived its program does not fit the one compiled in its place.
      if (step && !need.program() && step->round.lock() == settings_.round) {
        settings_.steps.push_back(std::move(step));
      } else {
        need.add_steps(id);
      }
    }
    if (!need.program() && need.steps().empty()) return absl::OkStatus();

    FL_RETURN_IF_ERROR(stream_.SendNeed(need));
    if (need.program()) FL_RETURN_IF_ERROR(ReceiveProgram(program_id));
    for (const int64_t id : need.steps()) FL_RETURN_IF_ERROR(ReceiveStep(id));
    return stream_.DropRequest();
  }

  absl::Status ReceiveProgram(int64_t id) {
    FL_ASSIGN_OR_RETURN(const v1::Request* request, stream_.Receive(v1::Request::kProgram));
    FL_ASSIGN_OR_RETURN(settings_.round,
                        Compile<CompiledRound>(id, *request, [&]() -> Compiled<CompiledRound> {
                          FL_ASSIGN_OR_RETURN(Round round, DecodeProgram(request->program()));
                          return CompileRound(std::move(round), *resources_.tier.kernels);
                        }));
    return absl::OkStatus();
  }

  absl::Status ReceiveStep(int64_t id) {
    FL_ASSIGN_OR_RETURN(const v1::Request* request, stream_.Receive(v1::Request::kStep));
    FL_ASSIGN_OR_RETURN(auto step,
                        Compile<CompiledStep>(id, *request, [&]() -> Compiled<CompiledStep> {
                          FL_ASSIGN_OR_RETURN(const Graph graph, DecodeGraph(request->step()));
                          return CompileStep(settings_.round, graph);
                        }));
    settings_.steps.push_back(std::move(step));
    return absl::OkStatus();
  }

  // Within the limits on work and memory. Caches the result.
  template <typename T>
  Compiled<T> Compile(int64_t id, const v1::Request& request,
                      absl::FunctionRef<Compiled<T>()> compile) {
    std::shared_ptr<T> code;
    const auto task = [&]() -> absl::Status {
      FL_ASSIGN_OR_RETURN(code, compile());
      return absl::OkStatus();
    };
    FL_ASSIGN_OR_RETURN(const int64_t measured, memory_.Compile(CompileWorkFor(request), task));
    code->bytes = std::max(code->bytes, measured);
    cache_.Insert({caller_, id}, code, code->bytes);
    return code;
  }

  int64_t CodeBytes() const {
    int64_t bytes = settings_.round->bytes + Cache::kEntryBytes;
    for (const auto& step : settings_.steps) bytes += step->bytes + Cache::kEntryBytes;
    return bytes;
  }

  absl::Status CheckRowsFit() {
    for (const ClientPlan& client : clients_) {
      if (absl::Status status = CheckFits("its rows", RowBytes(client)); !status.ok()) {
        failed_client_ = client.position;
        return status;
      }
    }
    return absl::OkStatus();
  }

  // Ahead of RoundRun::Start, which would do it without limits.
  absl::Status CompileForCohort() {
    // The program's other rounds wait for this one meanwhile.
    const RoundMemory::Seconds patience = memory_.patience();
    memory_.set_patience(std::min(patience, kShortPatience));
    const auto task = [&] { return ForCohort(settings_.round, settings_.clients).status(); };
    absl::Status status = memory_.Compile(kMaxCompileWork, task).status();
    memory_.set_patience(patience);
    return status;
  }

  absl::Status StartRun() {
    FL_RETURN_IF_ERROR(CheckFits("the compiled graphs and their constants", CodeBytes()));
    FL_RETURN_IF_ERROR(CheckRowsFit());
    FL_RETURN_IF_ERROR(CompileForCohort());
    FL_RETURN_IF_ERROR(memory_.HoldCode(CodeBytes()));
    settings_.claim_memory = [this](const WorkingMemory& need) {
      return memory_.HoldWork(need, clients_);
    };
    FL_ASSIGN_OR_RETURN(run_, RoundRun::Start(settings_, resources_.pool, memory_.cancelled()));
    return absl::OkStatus();
  }

  absl::StatusOr<RowTables> FetchRows(const Wave& wave) {
    RowTables tables;
    tables.reserve(wave.tables.size());
    std::vector<Wave::Table> missing;
    v1::Need need;
    int64_t incoming = 0;
    std::vector<int64_t> ids(wave.tables.size());
    std::ranges::transform(wave.tables, ids.begin(), &Wave::Table::id);
    // What the cached ones take beyond what the cohort says, and so beyond what the round holds.
    int64_t excess = 0;
    std::vector<std::shared_ptr<const Rows>> cached = cache_.FindAll<Rows>(caller_, ids, &excess);
    for (size_t i = 0; i < ids.size(); ++i) {
      const Wave::Table& table = wave.tables[i];
      if (cached[i]) {
        excess -= table.bytes + Cache::kEntryBytes;
        tables.emplace(table.id, std::move(cached[i]));
      } else {
        FL_RETURN_IF_ERROR(CheckId(table.id));
        missing.push_back(table);
        need.add_rows(table.id);
        incoming += table.bytes + Cache::kEntryBytes;
      }
    }
    FL_REQUIRE(excess <= 0, "the cached tables have ", excess, " more bytes than the cohort says");
    if (missing.empty()) return tables;

    FL_RETURN_IF_ERROR(memory_.ExpectRows(incoming));
    FL_RETURN_IF_ERROR(stream_.SendNeed(std::move(need)));
    for (absl::Span<const Wave::Table> rest = missing; !rest.empty();) {
      FL_ASSIGN_OR_RETURN(const size_t count, ReceiveTables(rest, tables));
      rest.remove_prefix(count);
    }
    FL_RETURN_IF_ERROR(stream_.DropRequest());
    FL_RETURN_IF_ERROR(memory_.ExpectRows(0));
    return tables;
  }

  // Adds the first few of `wanted` to `tables` and to the cache, and returns how many.
  absl::StatusOr<size_t> ReceiveTables(absl::Span<const Wave::Table> wanted, RowTables& tables) {
    FL_ASSIGN_OR_RETURN(const v1::Request* request, stream_.Receive(v1::Request::kRows));
    const size_t count = request->rows().tables_size();
    FL_REQUIRE(count > 0 && count <= wanted.size(), "the worker needs ", wanted.size(),
               " tables and got ", count);
    std::vector<std::shared_ptr<const Rows>> received;
    for (int i = 0; i < count; ++i) {
      FL_ASSIGN_OR_RETURN(Rows rows, AllocateRows(request->rows().tables(i), wanted[i].bytes));
      received.push_back(std::make_shared<const Rows>(std::move(rows)));
    }
    for (size_t i = 0; i < count; ++i) {
      const Rows& rows = *received[i];
      for (int field = 0; field < std::ssize(rows.types()); ++field) {
        FL_RETURN_IF_ERROR(stream_.ReceiveBytes(WireBytes(rows, field)));
      }
      cache_.Insert({caller_, wanted[i].id}, received[i], rows.bytes());
      tables.emplace(wanted[i].id, std::move(received[i]));
    }
    return count;
  }

  Stream& stream_;
  Resources& resources_;
  Cache& cache_;
  RoundMemory& memory_;
  const int64_t caller_;
  std::optional<int64_t>& failed_client_;
  RoundSettings settings_;
  // The packed words, into which `clients_` point.
  Buffer cohort_;
  std::vector<ClientPlan> clients_;
  std::unique_ptr<RoundRun> run_;
};

}  // namespace

bool ServeRound(const v1::Start& start, Stream& stream, Resources& resources, RoundMemory& memory,
                int64_t caller) {
  std::optional<int64_t> failed_client;
  absl::Status status;
  try {
    for (const int64_t id : start.released()) resources.cache.Erase({caller, id});
    const absl::StatusOr<std::optional<RoundResult>> result =
        Exchange(stream, resources, memory, caller, failed_client).Run(start);
    status = result.ok() ? stream.DropRequest() : result.status();
    memory.Unpin();
    if (status.ok() && result->has_value()) status = stream.SendResult(**result);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("an allocation failed");
  }
  if (!status.ok()) stream.SendFailure(status, failed_client);
  return status.ok();
}

}  // namespace fedlane::worker
