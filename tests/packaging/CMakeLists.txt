# Builds host.cc against the runtime given as RUNTIME_LIBRARY.
cmake_minimum_required(VERSION 3.25)
project(host LANGUAGES CXX)

# The headers that `make` has fetched already, if it has.
list(APPEND CMAKE_PREFIX_PATH "${PROJECT_SOURCE_DIR}/../../build/editable/headers")
include(../../cmake/headers.cmake)
add_executable(host host.cc)
target_compile_options(host PRIVATE -Wall -Wextra -Werror)
target_link_libraries(host PRIVATE ort_ext_headers "${RUNTIME_LIBRARY}")
