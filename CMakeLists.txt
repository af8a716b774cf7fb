cmake_minimum_required(VERSION 3.18)
project(tokenmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Same bits: the compiler may not fuse a multiply and an add in one copy of a loop and not another.
set(FLAGS -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

nanobind_add_module(_kernels NOMINSIZE
  csrc/module.cpp csrc/pool.cpp csrc/program.cpp csrc/sampler.cpp)
target_compile_options(_kernels PRIVATE ${FLAGS})
target_link_libraries(_kernels PRIVATE Threads::Threads)

function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE ISA=${isa} ISA_NAME="${isa}")
  target_compile_options(${isa} PRIVATE ${FLAGS} ${ARGN})
  target_link_libraries(_kernels PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_bf16 ${AVX512} -mavx512bf16)
endif()

install(TARGETS _kernels LIBRARY DESTINATION tokenmill/backends/native)
