// Times the kernels of each tier that this CPU can run, and the core's arithmetic ceiling.
#include <benchmark/benchmark.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>

#include "cpu_dispatch/dispatch.h"

namespace fedlane::cpu {
namespace {

// Aligned like the executor's arrays.
std::shared_ptr<float> Array(int64_t count) {
  auto* data = static_cast<float*>(std::aligned_alloc(64, (count / 16 + 2) * 64));
  for (int64_t i = 0; i < count; ++i) data[i] = static_cast<float>(i % 17 + 1) / 16;
  return {data, std::free};
}

void CountPerSecond(benchmark::State& state, const char* name, double each_iteration) {
  state.counters[name] = {each_iteration, benchmark::Counter::kIsIterationInvariantRate};
}

// Twelve independent chains, enough to fill two pipelines of latency five.
constexpr int kChains = 12;
constexpr int kChainLength = 1000;
#define FEDLANE_EACH_CHAIN(instruction) \
  ".rept 10\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction "\n.endr\n.endr\n"

// In assembly, because everything here is compiled for the plain architecture.
void FmaCeiling(benchmark::State& state, const std::string& tier) {
  const int lanes = tier == "avx512" ? 16 : tier == "avx2" ? 8 : 4;
  for ([[maybe_unused]] auto _ : state) {
    for (int i = 0; i < kChainLength / 10; ++i) {
#if defined(__x86_64__)
#define FEDLANE_CLOBBERS \
  "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11"
      if (lanes == 16) {
        asm volatile(FEDLANE_EACH_CHAIN("vfmadd231ps %%zmm14, %%zmm15, %%zmm\\i") "vzeroupper" ::
                         : FEDLANE_CLOBBERS);
      } else {
        asm volatile(FEDLANE_EACH_CHAIN("vfmadd231ps %%ymm14, %%ymm15, %%ymm\\i") "vzeroupper" ::
                         : FEDLANE_CLOBBERS);
      }
#else
      asm volatile(FEDLANE_EACH_CHAIN("fmla v\\i\\().4s, v14.4s, v15.4s")::
                       : "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11");
#endif
    }
  }
  CountPerSecond(state, "flop", 2.0 * lanes * kChains * kChainLength);
}

// The three products of a dense layer's step: x w, g w', and w += x' g.
enum class Product { kForward, kBackward, kUpdate };

void DenseLayer(benchmark::State& state, const Kernels* kernels, Product product) {
  const int64_t batch = state.range(0), in = state.range(1), out = state.range(2);
  const auto x = Array(batch * in), w = Array(in * out), g = Array(batch * out);
  const auto scratch = Array(kernels->matmul_scratch_bytes / 4);
  const Matmul products[] = {{batch, out, in, {x.get(), in, 1}, {w.get(), out, 1}, g.get(), out},
                             {batch, in, out, {g.get(), out, 1}, {w.get(), 1, out}, x.get(), in},
                             {in,
                              out,
                              batch,
                              {x.get(), 1, in},
                              {g.get(), out, 1},
                              w.get(),
                              out,
                              nullptr,
                              false,
                              w.get(),
                              0}};
  Matmul matmul = products[static_cast<int>(product)];
  matmul.scratch = scratch.get();
  for ([[maybe_unused]] auto _ : state) kernels->matmul(matmul);
  CountPerSecond(state, "flop", 2.0 * batch * in * out);
}

void Map(benchmark::State& state, const Kernels* kernels, MapOp op) {
  const int64_t count = state.range(0);
  const auto in = Array(count), out = Array(count);
  const MapOperand operands[] = {{in.get(), false}, {in.get(), false}, {in.get(), false}};
  for ([[maybe_unused]] auto _ : state)
    kernels->map[static_cast<int>(op)](operands, out.get(), count);
  CountPerSecond(state, "elements", count);
}

void Softmax(benchmark::State& state, const Kernels* kernels) {
  const int64_t rows = state.range(0), columns = state.range(1);
  const auto in = Array(rows * columns), out = Array(rows * columns);
  for ([[maybe_unused]] auto _ : state) kernels->softmax(in.get(), rows, columns, out.get());
  CountPerSecond(state, "elements", rows * columns);
}

void Register(const Tier& tier) {
  const auto add = [&](const std::string& name, auto function, const auto&... arguments) {
    return benchmark::RegisterBenchmark((name + "/" + tier.name).c_str(), function, arguments...);
  };
  if (tier.name != "portable") add("FmaCeiling", FmaCeiling, tier.name);
  for (const auto& [name, product] : {std::pair{"Forward", Product::kForward},
                                      {"Backward", Product::kBackward},
                                      {"Update", Product::kUpdate}}) {
    add(name, DenseLayer, tier.kernels, product)
        ->ArgNames({"batch", "in", "out"})
        ->Args({10, 60, 10})
        ->Args({20, 784, 10})
        ->Args({10, 784, 200})
        ->Args({10, 200, 200})
        ->Args({4, 256, 1024})
        ->Args({20, 9216, 128})
        ->Args({512, 512, 512});
  }
  for (const auto& [name, op] : {std::pair{"Add", MapOp::kAdd},
                                 {"MultiplyAdd", MapOp::kMultiplyAdd},
                                 {"Divide", MapOp::kDivide},
                                 {"Sqrt", MapOp::kSqrt},
                                 {"Exp", MapOp::kExp},
                                 {"Sigmoid", MapOp::kSigmoid},
                                 {"Tanh", MapOp::kTanh}}) {
    add(name, Map, tier.kernels, op)->Arg(512);
  }
  add("Softmax", Softmax, tier.kernels)->Args({10, 10})->Args({100, 1000});
}

}  // namespace
}  // namespace fedlane::cpu

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  const fedlane::cpu::ScopedFloatMode mode;
  for (const fedlane::cpu::Tier& tier : fedlane::cpu::ProbeCpu().tiers) {
    if (tier.missing_features.empty()) fedlane::cpu::Register(tier);
  }
  benchmark::RunSpecifiedBenchmarks();
}
