find_package(benchmark CONFIG REQUIRED)

add_executable(kernel_benchmarks kernels.cc)
target_link_libraries(kernel_benchmarks PRIVATE fedlane_cpu_dispatch benchmark::benchmark)
