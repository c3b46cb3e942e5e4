cmake_minimum_required(VERSION 3.25)
project(ort_ext VERSION 0.1.0 LANGUAGES CXX)

# Each instruction set, best first, with its Highway target.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(all_isas avx512 avx2 baseline)
  set(highway_avx512 HWY_AVX3)
  set(highway_avx2 HWY_AVX2)
  set(highway_baseline HWY_SSE2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(all_isas neon)
  set(highway_neon HWY_NEON_WITHOUT_AES)
else()
  message(FATAL_ERROR "ort-ext supports x86-64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

set(ORT_EXT_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
set(ORT_EXT_ISAS "${all_isas}" CACHE STRING "The instruction sets to build CPU kernels for")
set(ORT_EXT_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")
option(ORT_EXT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${ORT_EXT_WERROR})

include(cmake/headers.cmake)

# Formulas say where they fuse a multiply and an add, so that their error bounds hold.
set(cxx_options -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
add_library(ort_ext_options INTERFACE)
if(ORT_EXT_SANITIZE)
  list(APPEND cxx_options -fsanitize=${ORT_EXT_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  target_link_options(ort_ext_options INTERFACE -fsanitize=${ORT_EXT_SANITIZE})
else()
  target_link_options(ort_ext_options INTERFACE "LINKER:--no-undefined")
endif()
target_compile_options(ort_ext_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
target_include_directories(ort_ext_options INTERFACE custom_ops)
target_link_libraries(ort_ext_options INTERFACE ort_ext_headers)
# nodelete: the runtime unloads a library once no options hold it, but our domain is kept for good.
target_link_options(ort_ext_options INTERFACE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/custom_ops/ort/exports.map" "LINKER:-z,nodelete")

# Schemas, plans and the adapter: all but the back ends, which test builds replace.
file(GLOB common_sources CONFIGURE_DEPENDS custom_ops/core/*.cc custom_ops/ops/*.cc custom_ops/ort/*.cc)
list(FILTER common_sources EXCLUDE REGEX "/backends.cc$")
add_library(ort_ext_common OBJECT ${common_sources})
target_link_libraries(ort_ext_common PUBLIC ort_ext_options)
target_compile_definitions(ort_ext_common PRIVATE ORT_EXT_VERSION="${PROJECT_VERSION}")

add_library(ort_ext MODULE custom_ops/ort/backends.cc custom_ops/cpu/dispatch.cc)
target_link_libraries(ort_ext PRIVATE ort_ext_common)

# The CPU kernels are compiled once for each instruction set. No -m flag is given: Highway enables
# the instructions for our functions alone, so shared inline code runs on every machine.
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS custom_ops/cpu/*.cc)
list(FILTER cpu_sources EXCLUDE REGEX "/dispatch.cc$")
# Interleaves the long dependency chains of neighbouring vectors, which GCC otherwise leaves apart.
set_source_files_properties(custom_ops/cpu/activations.cc PROPERTIES COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>" SKIP_PRECOMPILE_HEADERS ON)
foreach(isa IN LISTS ORT_EXT_ISAS)
  if(NOT isa IN_LIST all_isas)
    message(FATAL_ERROR "ORT_EXT_ISAS holds ${isa}, but may hold only ${all_isas}")
  endif()
  add_library(ort_ext_${isa} OBJECT ${cpu_sources})
  target_link_libraries(ort_ext_${isa} PRIVATE ort_ext_options)
  target_compile_definitions(ort_ext_${isa} PRIVATE ORT_EXT_ISA=${isa}
    HWY_BASELINE_TARGETS=${highway_${isa}} HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES
    HWY_HEADER_ONLY)
  target_precompile_headers(ort_ext_${isa} PRIVATE custom_ops/core/context.h)
  target_link_libraries(ort_ext PRIVATE ort_ext_${isa})
  string(TOUPPER ${isa} upper)
  target_compile_definitions(ort_ext PRIVATE ORT_EXT_WITH_${upper})
endforeach()

include(cmake/cuda.cmake)

install(TARGETS ort_ext LIBRARY DESTINATION $<IF:$<BOOL:${SKBUILD}>,ort_ext,lib>)
