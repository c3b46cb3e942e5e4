# Defines ort_ext_headers: the headers of ONNX Runtime, Highway and nanoflann, from CMAKE_PREFIX_PATH
# or the system if they are new enough, else fetched into the build tree.

set(fetched "${PROJECT_BINARY_DIR}/headers")

function(require_runtime_api result directory)
  file(STRINGS "${directory}/onnxruntime_c_api.h" line REGEX "^#define ORT_API_VERSION")
  string(REGEX MATCH "[0-9]+" version "${line}")
  if(NOT version GREATER_EQUAL 24)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(require_highway_version result directory)
  file(STRINGS "${directory}/hwy/base.h" lines REGEX "^#define HWY_(MAJOR|MINOR) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers "." version)
  if(NOT version VERSION_GREATER_EQUAL 1.4)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(require_nanoflann_version result directory)
  file(STRINGS "${directory}/nanoflann.hpp" line REGEX "^#define NANOFLANN_VERSION 0x1[6-9]")
  if(NOT line)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

macro(find_headers)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
    HINTS "${fetched}/include" PATH_SUFFIXES onnxruntime onnxruntime/core/session
    VALIDATOR require_runtime_api NO_CMAKE_FIND_ROOT_PATH)
  find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h
    HINTS "${fetched}/include" VALIDATOR require_highway_version NO_CMAKE_FIND_ROOT_PATH)
  find_path(NANOFLANN_INCLUDE_DIR nanoflann.hpp
    HINTS "${fetched}/include" VALIDATOR require_nanoflann_version NO_CMAKE_FIND_ROOT_PATH)
endmacro()

find_headers()
if(NOT ONNXRUNTIME_INCLUDE_DIR OR NOT HIGHWAY_INCLUDE_DIR OR NOT NANOFLANN_INCLUDE_DIR)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  set(python "${Python_EXECUTABLE}")
  if(NOT SKBUILD)  # pip has installed py-rattler as a build requirement; plain CMake has not.
    set(tools "${PROJECT_BINARY_DIR}/fetch-tools")
    execute_process(COMMAND ${python} -m pip install --quiet --target "${tools}" py-rattler
      COMMAND_ERROR_IS_FATAL ANY)
    set(python "${CMAKE_COMMAND}" -E env "PYTHONPATH=${tools}" ${python})
  endif()
  message(STATUS "Fetching the headers of ONNX Runtime, Highway and nanoflann")
  execute_process(COMMAND ${python} "${CMAKE_CURRENT_LIST_DIR}/fetch_headers.py" "${fetched}"
    RESULT_VARIABLE ignored)
  find_headers()
endif()
if(NOT ONNXRUNTIME_INCLUDE_DIR OR NOT HIGHWAY_INCLUDE_DIR OR NOT NANOFLANN_INCLUDE_DIR)
  message(FATAL_ERROR "Could not fetch the headers of ONNX Runtime 1.24, Highway 1.4 and "
    "nanoflann 1.6. To build offline, set CMAKE_PREFIX_PATH to a folder whose include/ holds them.")
endif()

add_library(ort_ext_headers INTERFACE)
target_include_directories(ort_ext_headers SYSTEM INTERFACE
  "${ONNXRUNTIME_INCLUDE_DIR}" "${HIGHWAY_INCLUDE_DIR}" "${NANOFLANN_INCLUDE_DIR}")
