# The kernel tests alone, for a cross-compiler that has none of the worker's other libraries.
cmake_minimum_required(VERSION 3.25)
project(fedlane_kernel_tests LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_subdirectory(${GOOGLETEST_SOURCE_DIR} googletest EXCLUDE_FROM_ALL)

cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../../../..)
include_directories(${root})
add_compile_options(-ffp-contract=off)
add_subdirectory(${root}/cpu_dispatch cpu_dispatch)

file(GLOB sources CONFIGURE_DEPENDS ${root}/tests/cpu_dispatch/*_test.cc)
add_executable(cpu_dispatch_test ${sources})
target_link_libraries(cpu_dispatch_test PRIVATE fedlane_cpu_dispatch gmock gtest_main)
# So that the emulator needs no libraries of the target.
target_link_options(cpu_dispatch_test PRIVATE -static)
