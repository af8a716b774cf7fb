cmake_minimum_required(VERSION 3.18)
project(tokenmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Same bits: the compiler may not fuse a multiply and an add in one copy of a loop and not another.
set(FLAGS -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

# pip builds the Python module. CMake alone builds the kernels' own tests.
if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  set(TARGET _kernels)
  nanobind_add_module(_kernels NOMINSIZE csrc/module.cpp csrc/sampler.cpp)
  install(TARGETS _kernels LIBRARY DESTINATION tokenmill/backends/native)
else()
  set(TARGET test_kernels)
  add_executable(test_kernels tests/kernels.cpp)
endif()

find_package(Threads REQUIRED)
target_sources(${TARGET} PRIVATE csrc/entry_runner.cpp csrc/experts.cpp csrc/feedback.cpp
               csrc/pager.cpp csrc/pool.cpp csrc/program.cpp csrc/self_check.cpp)
target_compile_options(${TARGET} PRIVATE ${FLAGS})
target_link_libraries(${TARGET} PRIVATE Threads::Threads)

function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE ISA=${isa} ISA_NAME="${isa}")
  target_compile_options(${isa} PRIVATE ${FLAGS} ${ARGN})
  target_link_libraries(${TARGET} PRIVATE ${isa})
endfunction()

# Sanitized kernels take a minute to compile, so there is one set: all that this processor has.
if(SANITIZE)
  set(CHECKS -fsanitize=${SANITIZE} -fno-sanitize-recover=all -O1 -DONE_SET)
  add_kernels(portable -march=native ${CHECKS})
  target_compile_options(${TARGET} PRIVATE ${CHECKS})
  target_link_options(${TARGET} PRIVATE ${CHECKS})
  return()
endif()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx2_vnni ${AVX2} -mavxvnni)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  add_kernels(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
  add_kernels(amx ${AVX512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
  add_kernels(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
