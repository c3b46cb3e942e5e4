# Adds the CUDA kernels to ort_ext. The CUDA runtime is linked statically, so the library still
# loads where there is no driver.

option(ORT_EXT_CUDA_TESTS "Define the CUDA test libraries of tests/cuda" OFF)

set(oldest_cuda 13.0)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS custom_ops/cuda/*.cc custom_ops/cuda/*.cu)

string(TOUPPER "${ORT_EXT_CUDA}" cuda_choice)
set(with_cuda ${ORT_EXT_CUDA})
if(cuda_choice STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(with_cuda ${CMAKE_CUDA_COMPILER})
endif()

if(with_cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(use_default_architectures TRUE)
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_cuda)
    set(with_cuda FALSE)
    set(too_old "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, but the CUDA kernels need ${oldest_cuda}")
    if(NOT cuda_choice STREQUAL "AUTO")
      message(FATAL_ERROR "${too_old}")
    endif()
    message(WARNING "${too_old}: building without them")
  endif()
endif()

if(with_cuda)
  # Turing to Blackwell. The PTX is 10.0's, since it must also serve 11.0, which has no machine code.
  # Set only now, since an old nvcc would refuse them.
  if(use_default_architectures)
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100 120-real
      CACHE STRING "The GPUs to build for" FORCE)
  endif()
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)  # CMake knows this from 3.25.2 on.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

  add_library(ort_ext_cuda OBJECT ${cuda_sources})
  set_target_properties(ort_ext_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(ort_ext_cuda PRIVATE ort_ext_options)
  target_include_directories(ort_ext_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # As on the CPU, only the formulas fuse a multiply and an add.
  set(nvcc_options -fmad=false -Xptxas=-warn-spills -Xcompiler=-Wall,-Wextra)
  target_compile_options(ort_ext_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
  set_source_files_properties(custom_ops/cuda/half_activations.cu
    PROPERTIES COMPILE_OPTIONS -prec-div=false)

  # ort_ext was defined before the language was, so it lacks these.
  set_target_properties(ort_ext PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static)
  target_link_libraries(ort_ext PRIVATE ort_ext_cuda)
  target_compile_definitions(ort_ext PRIVATE ORT_EXT_WITH_CUDA)
endif()

if(ORT_EXT_CUDA_TESTS)
  add_subdirectory(tests/cuda EXCLUDE_FROM_ALL)
endif()
