# Two libraries for `pytest tests/ops --library PATH`. Neither is installed.

function(add_staged_library name)
  add_library(${name} MODULE staging.cc ${ARGN})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  target_link_libraries(${name} PRIVATE ort_ext_common)
endfunction()

# The real kernels, for a GPU with only the CPU wheel of the runtime.
if(TARGET ort_ext_cuda)
  add_staged_library(ort_ext_cuda_device)
  target_link_libraries(ort_ext_cuda_device PRIVATE ort_ext_cuda)
endif()

# The same source as plain C++, on an emulated GPU. Of the toolkit it takes only headers.
find_package(CUDAToolkit ${oldest_cuda} REQUIRED)
add_staged_library(ort_ext_cuda_host ${cuda_sources} host/runtime.cc host/threads.cc)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
target_include_directories(ort_ext_cuda_host PRIVATE host)
target_include_directories(ort_ext_cuda_host SYSTEM PRIVATE
  ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_INCLUDE_DIRS}/cccl)
target_compile_definitions(ort_ext_cuda_host PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
target_compile_options(ort_ext_cuda_host PRIVATE
  -Wno-unknown-pragmas -fno-strict-aliasing -fcf-protection=none)
# Thrust binds references to null on purpose.
set_source_files_properties(../../custom_ops/cuda/sort.cu PROPERTIES COMPILE_OPTIONS -fno-sanitize=null)
