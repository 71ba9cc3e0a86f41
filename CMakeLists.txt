cmake_minimum_required(VERSION 3.18)
project(fsconv LANGUAGES CXX)

option(FSCONV_SELFTEST "Build the kernels' stand-alone test instead of the Python module" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "fsconv's kernels use the vector extensions of GCC and Clang; found ${CMAKE_CXX_COMPILER_ID}")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Offsets of taps that are never live may wrap around; they are not used.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fwrapv)

add_library(kernels STATIC csrc/dispatch.cpp csrc/runtime.cpp csrc/winograd_cover.cpp)
target_include_directories(kernels PUBLIC csrc)
if(NOT APPLE)
  # GCC's OpenMP runtime, with Clang too: it is the one that torch loads. See csrc/runtime.cpp.
  target_link_libraries(kernels PUBLIC gomp)
endif()

function(add_instruction_set name lanes registers features)
  add_library(${name} OBJECT csrc/kernels.cpp)
  target_compile_definitions(${name} PRIVATE FSCONV_ISA=${name} FSCONV_LANES=${lanes} FSCONV_REGISTERS=${registers})
  if(features)
    target_compile_definitions(${name} PRIVATE FSCONV_FEATURES="${features}")
  endif()
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx512 16 32 "avx2,fma,bmi,popcnt,avx512f,avx512bw,avx512dq,avx512vl")
  add_instruction_set(avx2 8 16 "avx2,fma,bmi,popcnt")
  add_instruction_set(sse2 4 16 "")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon 4 32 "")
else()
  add_instruction_set(portable 4 16 "")
endif()

if(FSCONV_SELFTEST)
  # AVX-512's vector width and tiles in baseline instructions, so that any machine tests them.
  add_instruction_set(wide 16 32 "")
  target_compile_definitions(wide PRIVATE FSCONV_EMULATE_BF16_DOT)
  add_executable(selftest tests/native/selftest.cpp)
  target_link_libraries(selftest PRIVATE kernels)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_C NO_EXTRAS csrc/module.cpp)
  target_link_libraries(_C PRIVATE kernels)
endif()
