cmake_minimum_required(VERSION 3.18)
project(greenroom LANGUAGES CXX)

option(GREENROOM_AVX512 "Build the avx512 path, which is a third of the build." ON)
option(GREENROOM_EMULATE_AVX512 "Build the avx512 path for AVX2 machines, to test it there. Very slow." OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(native ${CMAKE_CURRENT_SOURCE_DIR}/kernels/cpu/native)
file(GLOB shared_sources CONFIGURE_DEPENDS ${native}/*.cpp ${native}/operations/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${native}/kernels/*.cpp)

# A compiler that is free to fuse a multiply and an add may do so in one tile shape and not in another.
set(strict_options -ffp-contract=off -fno-fast-math -Wall -Wextra)

# Most files take longer to parse their headers than to compile. A compiler cache can't work with precompiled ones.
function(precompile_headers target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE <algorithm> <atomic> <cmath> <memory> <span> <thread> <vector> ${ARGN})
  endif()
endfunction()

nanobind_add_module(_native NOMINSIZE ${shared_sources})
target_compile_options(_native PRIVATE ${strict_options})
target_include_directories(_native PRIVATE ${native})
target_compile_definitions(_native PRIVATE KERNEL_PATH=portable KERNEL_PATH_HEADER="vector/portable.h")  # For packing.
target_link_libraries(_native PRIVATE Threads::Threads)
precompile_headers(_native <functional> <string>)
if(TARGET nanobind-static AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
install(TARGETS _native LIBRARY DESTINATION greenroom/kernels/cpu)

# Compiles every kernel into the namespace greenroom::<name>, over vector/<name>.h.
function(add_kernel_path name)
  add_library(${name} OBJECT ${kernel_sources})
  target_include_directories(${name} PRIVATE ${native})
  target_compile_definitions(${name} PRIVATE KERNEL_PATH=${name} KERNEL_PATH_HEADER="vector/${name}.h")
  target_compile_options(${name} PRIVATE ${strict_options} ${ARGN})
  if(name MATCHES "^avx")
    precompile_headers(${name} <immintrin.h>)
  else()
    precompile_headers(${name})
  endif()
  target_link_libraries(_native PRIVATE "$<FILTER:$<TARGET_OBJECTS:${name}>,EXCLUDE,[.][gp]ch$>")
  add_dependencies(_native ${name})
endfunction()

# Keep these in rising order of what they ask of the machine. The linker keeps the first copy of an inline function
# that several objects share, such as one of the standard library's, and every later path can run that copy.
add_kernel_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_path(avx2 -mavx2 -mfma -mf16c)
  if(GREENROOM_EMULATE_AVX512)
    add_kernel_path(avx512 -mavx2 -mfma -Wno-psabi -DEMULATE_AVX512)
    target_compile_definitions(_native PRIVATE EMULATE_AVX512)
  elseif(GREENROOM_AVX512)
    add_kernel_path(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mavx512vnni
                    -mavx512vbmi)
  else()
    target_compile_definitions(_native PRIVATE WITHOUT_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_path(neon -march=armv8.2-a+dotprod)
endif()

# The build's digest covers all that decides the arithmetic or a layout.
file(GLOB_RECURSE digested CONFIGURE_DEPENDS ${native}/*.cpp ${native}/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${digested})
set(digest ${CMAKE_SYSTEM_PROCESSOR}${GREENROOM_EMULATE_AVX512})
foreach(source ${CMAKE_CURRENT_LIST_FILE} ${digested})
  file(SHA256 ${source} source_digest)
  string(SHA256 digest "${digest}${source_digest}")
endforeach()
string(SUBSTRING ${digest} 0 16 digest)
set_property(SOURCE ${native}/paths.cpp PROPERTY COMPILE_DEFINITIONS KERNEL_BUILD="${digest}")
